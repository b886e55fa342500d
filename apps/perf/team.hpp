// One side's pairs, each on a thread of its own, and the steps that they go through for every size.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "perf/flags.hpp"
#include "perf/report.hpp"
#include "perf/workload.hpp"

namespace weft::apps::perf {

class Team {
 public:
  Team(const Context& context, const Plan& plan, Role role, const Place& place);

  [[nodiscard]] Link& link(std::size_t pair) { return *members_[pair].link; }

  /// Each of these runs the whole plan. `meet` gives a pair its peer, and is called on that pair's thread.
  using Meet = std::function<Endpoint(std::size_t pair)>;
  void drive(const Meet& meet, Report& report);
  void serve(const Meet& meet);

 private:
  struct Member {
    std::unique_ptr<Workload> workload;
    std::unique_ptr<Link> link;  // Goes first, which ends every operation on the workload's buffers.

    Workload& set_up(const Plan& run);
  };

  void on_each_thread(const Meet& meet, const std::function<void(std::size_t pair)>& work,
                      const std::function<void()>& on_failure);

  std::vector<Plan> runs_;
  std::vector<Member> members_;
};

}  // namespace weft::apps::perf

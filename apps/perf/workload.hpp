// One side of one test at one size: what all tests share.
#pragma once

#include <memory>
#include <string>

#include "perf/buffers.hpp"
#include "perf/link.hpp"
#include "perf/loops.hpp"
#include "perf/meter.hpp"
#include "perf/report.hpp"

namespace weft::apps::perf {

/// It owns the buffers, so after a failure it must outlive the link's worker.
class Workload {
 public:
  Workload(Link& link, const Plan& run);
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  virtual ~Workload() = default;

  /// Called once both sides have their memory.
  virtual void open() {}
  /// The client's part. It returns when the last byte is visible at the target.
  virtual void drive(Iterations iterations, Meter& meter) = 0;
  /// The server's part. The server goes on driving its worker afterwards, until the client has finished.
  virtual void serve(Iterations iterations) = 0;

  /// The client adds what the metrics cannot show.
  virtual void describe(Findings& /*findings*/) const {}

  /// The first thing that verifying found wrong, or nothing.
  [[nodiscard]] const std::string& fault() const { return fault_; }

 protected:
  /// Gives the source an iteration's own content, if payloads are verified.
  void prepare(std::uint64_t iteration) const {
    if (run_.verify) [[unlikely]] {
      fill_source(iteration);
    }
  }
  void verify_target(std::uint64_t iteration);
  void verify_element(std::uint64_t iteration, std::size_t element, std::span<const std::byte> bytes,
                      std::size_t poster = 0);
  void verify_number(std::uint64_t iteration, const char* what, std::uint64_t found, std::uint64_t expected);

  /// The server sees nothing of a one-sided transfer, so to verify, the sides take turns: a window at a time.
  template <class Function>
  void for_each_round(Iterations iterations, Function function) const {
    for (std::uint64_t first = iterations.first; first < iterations.end; first += run_.window) {
      function(Iterations{first, std::min(first + run_.window, iterations.end)});
    }
  }
  void prepare_round(Iterations round) const;
  void verify_round(Iterations round);

  /// The two ends of a stream of messages: the server says when the last one has been received.
  template <class Send>
  void stream_messages(Iterations iterations, Meter& meter, Send send) {
    stream(std::span{in_flight_}, iterations, meter, send, just_wait);
    await_turn();
  }
  void pass_turn() const;
  void await_turn() const;

  Link& link_;
  const Plan run_;
  const bool ping_pong_;
  std::unique_ptr<GpuMemory> gpu_;   ///< Null on a side that needs none, which then never starts CUDA.
  std::unique_ptr<Buffers> source_;  ///< Null on the side that only receives.
  std::unique_ptr<Buffers> target_;  ///< Null on the side that only sends.
  std::vector<Future<void>> in_flight_;

 private:
  void fill_source(std::uint64_t iteration) const;
  void note_fault(std::uint64_t iteration, const std::string& what);

  std::string fault_;
};

std::unique_ptr<Workload> make_tagged(Link& link, const Plan& run);
std::unique_ptr<Workload> make_active(Link& link, const Plan& run);
std::unique_ptr<Workload> make_put_or_get(Link& link, const Plan& run);
std::unique_ptr<Workload> make_atomic(Link& link, const Plan& run);
std::unique_ptr<Workload> make_from_kernel(Link& link, const Plan& run);

/// The one of those that the test needs.
std::unique_ptr<Workload> make_workload(Link& link, const Plan& run);

}  // namespace weft::apps::perf

// For each size: allocate, warm up, measure, and compare notes. `drive` and `serve` mirror each other step by step.
#include "perf/team.hpp"

#include <atomic>
#include <barrier>
#include <latch>
#include <thread>

namespace weft::apps::perf {
namespace {

Iterations warm_up_of(const Plan& run) { return {0, run.warm_up}; }
Iterations timed_part_of(const Plan& run) { return {run.warm_up, run.warm_up + run.iterations}; }

}  // namespace

Team::Team(const Context& context, const Plan& plan, Role role, const Place& place)
    : runs_(plan.runs()), members_(plan.pairs) {
  for (std::size_t pair = 0; pair < members_.size(); ++pair) {
    members_[pair].link = std::make_unique<Link>(context, plan, role, place.cpu_of(pair));
  }
}

Workload& Team::Member::set_up(const Plan& run) {
  workload.reset();
  link->agree(attempt([&] { workload = make_workload(*link, run); }).message());
  workload->open();
  return *workload;
}

void Team::drive(const Meet& meet, Report& report) {
  std::barrier together{static_cast<std::ptrdiff_t>(members_.size())};
  std::atomic<bool> complete{true};
  std::vector<Measurement> measurements(members_.size());

  const auto work = [&](std::size_t pair) {
    Link& own = link(pair);
    for (const Plan& run : runs_) {
      Workload& workload = members_[pair].set_up(run);
      bool timed = false;
      Meter meter{[&](const Meter& running) {
        // Operations on mapped memory finish at once, and would never notice that the peer has died.
        own.worker().progress();
        own.throw_if_gone();
        if (timed) report.progress(run, running);
      }};
      meter.start();
      workload.drive(warm_up_of(run), meter);
      own.agree(workload.fault());

      const Metrics before = own.peer().metrics();
      together.arrive_and_wait();
      timed = true;
      meter.start();
      workload.drive(timed_part_of(run), meter);
      measurements[pair] = meter.read();
      Findings findings{way_taken(before, own.peer().metrics())};
      workload.describe(findings);
      own.agree(workload.fault());

      together.arrive_and_wait();
      if (pair == 0 && complete) report.result(run, measurements, findings);
    }
  };
  on_each_thread(meet, work, [&] {
    complete = false;
    together.arrive_and_drop();
  });
}

void Team::serve(const Meet& meet) {
  const auto work = [&](std::size_t pair) {
    const Link& own = link(pair);
    for (const Plan& run : runs_) {
      Workload& workload = members_[pair].set_up(run);
      workload.serve(warm_up_of(run));
      own.agree(workload.fault());

      workload.serve(timed_part_of(run));
      own.agree(workload.fault());
    }
  };
  on_each_thread(meet, work, [] {});
}

void Team::on_each_thread(const Meet& meet, const std::function<void(std::size_t pair)>& work,
                          const std::function<void()>& on_failure) {
  std::vector<Error> failures(members_.size());
  std::latch taken_over{static_cast<std::ptrdiff_t>(members_.size())};
  const auto run_pair = [&](std::size_t pair) {
    Error& failure = failures[pair];
    failure = attempt([&] { link(pair).take_over(); }).failure();
    taken_over.arrive_and_wait();  // Or the first pair's waits would drive the workers that its thread made.
    if (!failure) {
      failure = attempt([&] {
                  link(pair).attach(meet(pair));
                  work(pair);
                  link(pair).close();
                }).failure();
    }
    if (!failure) return;
    members_[pair].link.reset();  // The peer learns of it now, not when the other pairs have finished.
    on_failure();
  };
  {
    std::vector<std::jthread> threads;
    for (std::size_t pair = 1; pair < members_.size(); ++pair) threads.emplace_back(run_pair, pair);
    run_pair(0);
  }
  for (const Error& failure : failures) {
    if (failure) failure.raise();
  }
}

}  // namespace weft::apps::perf

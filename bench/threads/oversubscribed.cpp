// Everything has its default, and the scheduler shares out the two CPUs.
#include "threads/threads.hpp"

#include "support/child.hpp"
#include "support/cpus.hpp"
#include "threads/loops.hpp"

namespace weft::bench {

void oversubscribed() {
  // First of all, since the workers' threads inherit it.
  const auto confine = [] { confine_this_thread({cpu_for(Role::caller), cpu_for(Role::worker)}); };
  child::call(confine);
  confine();
  start_far_side({}, {});
  Side near{{}, {}};
  connect(near);

  std::vector<double> medians, tails;
  for (int run = 0; run < 9; ++run) {
    std::vector<double> trips_us;
    while_answering(near, [&] {
      const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds{200};
      do {
        trips_us.push_back(1e6 * seconds_of([&] { ping(near, trips_us.size() + 1); }));
      } while (std::chrono::steady_clock::now() < end);
    });
    medians.push_back(median(trips_us));
    tails.push_back(percentile(trips_us, 99));
  }
  const std::string what = "oversubscribed: 8-byte round trip, four threads on two CPUs, ";
  report(what + "median", median(medians), "us", 30);
  report(what + "p99", median(tails), "us", 30);
}

}  // namespace weft::bench

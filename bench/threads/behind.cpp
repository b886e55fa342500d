// Both workers are inline and pinned, so each thread has to share its time between the transfer and the pings.
#include "threads/threads.hpp"

#include <algorithm>

#include "support/child.hpp"
#include "support/cpus.hpp"
#include "threads/loops.hpp"

namespace weft::bench {
namespace {

enum class Bulk : std::uint8_t { send, put, read };
constexpr Tag bulk_tag{3};

Future<Message>& bulk_receive() {
  static Future<Message> only;
  return only;
}

Future<> start_bulk(const Side& near, Bulk bulk) {
  if (bulk == Bulk::send) return near.peer.send(bulk_tag, near.region);
  if (bulk == Bulk::put) return near.peer.put(near.region, near.remote, {}, Completion::visible_at_target);
  return near.peer.read(near.region, near.remote);
}

/// The time of each round trip during one transfer. The first includes the call that starts the transfer, since a call
/// that did the copying itself would otherwise hold up no ping.
std::vector<double> trips_us_during(const Side& near, Bulk bulk, std::uint64_t seed) {
  if (bulk == Bulk::read) {
    child::call([seed] { write_pattern(far_side().region.bytes(), seed); });
  } else {
    write_pattern(near.region.bytes(), seed);
  }
  if (bulk == Bulk::send) child::call([] { bulk_receive() = far_side().worker.receive(bulk_tag, far_side().region); });

  std::vector<double> trips_us;
  while_answering(near, [&] {
    Future<> transfer;
    while (trips_us.empty() || !transfer.ready()) {
      const double seconds = seconds_of([&] {
        if (trips_us.empty()) transfer = start_bulk(near, bulk);
        ping(near, trips_us.size() + 1);
      });
      trips_us.push_back(1e6 * seconds);
    }
    transfer.get();
  });

  if (bulk == Bulk::send) child::call([] { bulk_receive().get(); });
  if (bulk == Bulk::read) {
    verify_pattern(near.region.bytes(), seed);
  } else {
    child::call([seed] { verify_pattern(far_side().region.bytes(), seed); });
  }
  return trips_us;
}

}  // namespace

void behind(const std::string& lane, bool is_heap) {
  const Setup setup{.is_tcp = lane == "tcp", .is_heap = is_heap, .size = std::size_t{1} << 30U};
  child::call([] { pin_this_thread(Role::worker); });
  pin_this_thread(Role::caller);
  start_far_side(setup, polling_inline);
  Side near{setup, polling_inline};
  connect(near);

  std::uint64_t seed = 0;
  for (const auto& [bulk, name] : {std::pair{Bulk::send, "send"}, {Bulk::put, "put"}, {Bulk::read, "read"}}) {
    std::vector<double> tails, longest;
    for (int run = 0; run < 3; ++run) {
      const std::vector<double> trips_us = trips_us_during(near, bulk, ++seed);
      tails.push_back(percentile(trips_us, 99));
      longest.push_back(std::ranges::max(trips_us));
    }
    const std::string what =
        "behind: 8-byte round trip in a 1 GiB " + lane + " " + name + (is_heap ? ", heap, " : ", library, ");
    report(what + "p99", median(tails), "us", 1000);
    // A stall holds up only one ping, however long it is, so the percentile can miss it.
    report(what + "longest", median(longest), "us");
  }
}

}  // namespace weft::bench

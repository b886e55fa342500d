// The child sends without ever waiting. The goals are the bounds that docs/guarantees.md states.
#include "scale/scale.hpp"

#include <algorithm>
#include <optional>

#include "support/child.hpp"

namespace weft::bench {
namespace {

constexpr std::uint64_t flood_count = 500'000;
constexpr double lane_mib = 4, receiver_bytes_per_message = 768, sender_bytes_per_send = 768;
constexpr double eager_credit_mib = 4, max_unexpected = 131'072;  // The defaults.

std::vector<std::uint8_t> flood_payload(std::size_t size) {
  std::vector<std::uint8_t> payload(size);
  std::ranges::generate(payload, [next = size]() mutable { return static_cast<std::uint8_t>(next++ % 251); });
  return payload;
}

struct Flooder {
  std::vector<std::uint8_t> payload;
  Context context;
  Worker worker{context, Mode::inline_progress};
  Endpoint peer{};
};

Flooder& flooder() {
  static Flooder only;
  return only;
}

}  // namespace

void flood(const std::string& lane, std::size_t size) {
  constexpr std::chrono::seconds until_stalled{2};
  const std::vector<std::uint8_t> expected = flood_payload(size);
  std::vector<std::uint8_t> buffer(size, 1);
  const Context context{{{"transports", lane}}};
  const Worker worker{context, Mode::inline_progress};
  const Listener listener = worker.listen();
  child::start([size, port = listener.port()] {
    flooder().payload = flood_payload(size);
    flooder().peer = flooder().worker.connect("127.0.0.1:" + std::to_string(port)).get();
  });
  const Endpoint peer = listener.accept().get();
  drive(worker, std::chrono::milliseconds{200});
  child::finish();

  const double before = resident_kib(), child_before = child::call([] { return resident_kib(); });
  child::start([=] {
    for (std::uint64_t tag = 0; tag < flood_count; ++tag) flooder().peer.send(Tag{tag}, flooder().payload);
    drive(flooder().worker, until_stalled);
  });
  drive(worker, until_stalled);
  child::finish();
  verify(static_cast<double>(worker.metrics().unexpected_messages) == max_unexpected, "the count of waiting messages");

  const std::string what = lane + ": 500,000 unreceived sends of " + std::to_string(size) + " bytes, ";
  constexpr double mib = 1024 * 1024;
  report(what + "at the receiver", (resident_kib() - before) / 1024, "MiB",
         lane_mib + 2 * eager_credit_mib + max_unexpected * receiver_bytes_per_message / mib);
  report(what + "at the sender", (child::call([] { return resident_kib(); }) - child_before) / 1024, "MiB",
         lane_mib + flood_count * sender_bytes_per_send / mib);

  // Nothing was dropped: all of it comes, or the first gigabyte.
  child::start([] { flooder().worker.receive(Tag{0}).get(); });
  for (std::uint64_t tag = 0; tag < std::min(flood_count, (std::uint64_t{1} << 30U) / size); ++tag) {
    std::ranges::fill(buffer, 0);
    verify(worker.receive(Match::any(), buffer).get().tag == Tag{tag} && buffer == expected, "a message of the flood");
  }
  peer.send(Tag{0}, {}).get();
  child::finish();
}

}  // namespace weft::bench

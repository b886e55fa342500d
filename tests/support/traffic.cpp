// The shared steps and checks on messages.
#include "support/traffic.hpp"

namespace weft::test {

void catch_up(const Worker& worker) {
  must(worker.run([] {}));
}

::testing::AssertionResult delivers(const Endpoint& sender, const Worker& receiver) {
  constexpr Tag tag{0xde11de11};
  Sends sends;
  for (const std::size_t size : small_and_large) {
    sends.add(sender, tag, size, size);
    if (auto received = receives(receiver, tag, size, size); !received) return received;
  }
  return sends.finish();
}

::testing::AssertionResult nothing_waits(const Worker& worker, const Match& match) {
  const std::optional<Message> found = must(worker.probe(match));
  if (!found) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << found->size << " bytes wait with tag " << found->tag.value;
}

::testing::AssertionResult receives(const Worker& worker, const Match& match, std::size_t size, std::uint64_t seed) {
  Bytes buffer(size);
  const Result<Message> message = wait(worker.receive(match, buffer));
  if (!message) return succeeds(message);
  if (message->size != size) return ::testing::AssertionFailure() << message->size << " bytes came, not " << size;
  return holds(buffer, seed);
}

::testing::AssertionResult all_succeed(std::vector<Future<void>>& futures) {
  for (std::size_t i = 0; i < futures.size(); ++i) {
    if (auto outcome = succeeds(futures[i]); !outcome) return outcome << " (operation " << i << ")";
  }
  return ::testing::AssertionSuccess();
}

Sends::~Sends() {
  for (Future<void>& future : futures_) future.cancel();
  for (Future<void>& future : futures_) future.wait_for(1s);
}

Future<void>& Sends::add(const Endpoint& peer, Tag tag, std::size_t size, std::uint64_t seed) {
  return futures_.emplace_back(peer.send(tag, payloads_.emplace_back(pattern(size, seed))));
}

::testing::AssertionResult Sends::finish() {
  for (Future<void>& future : futures_) {
    if (!future.valid()) continue;  // The test has taken this outcome itself.
    if (auto outcome = succeeds(future); !outcome) return outcome;
  }
  return ::testing::AssertionSuccess();
}

void MixedLanes::SetUp() {
  connect({}, {{"transports", lane() + ',' + other_lane()}});
  other = &add_peer({{"transports", other_lane()}});
}

}  // namespace weft::test

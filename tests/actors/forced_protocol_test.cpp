// Settings that force a protocol or a way to copy: the same bytes arrive, and the metrics show the way asked for.
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class ForcedProtocol : public Pair {
 protected:
  static std::vector<std::string> ways_to_copy() {
    if (lane() == "shm") return {"auto", "pull", "ring"};
    return {"auto"};
  }

  /// The bytes of this protocol and route, at the end that has counted more.
  [[nodiscard]] std::uint64_t bytes_by(std::string_view protocol, std::string_view route) const {
    return std::max(used(a->peer.metrics(), protocol, route).bytes, used(b->peer.metrics(), protocol, route).bytes);
  }
  [[nodiscard]] std::string both_metrics() const {
    return "a:\n" + describe(a->peer.metrics()) + "b:\n" + describe(b->peer.metrics());
  }

  /// Returns the bytes sent.
  std::uint64_t send_each_size(Memory from, Memory to) {
    std::uint64_t total = 0;
    for (const std::size_t size : {std::size_t{1}, 64 * KiB + 1, large_size}) {
      // Neither buffer is aligned, and the room is larger than the message.
      const Region source = a->filled(from, size + 1, size);
      const Region target = b->memory(to, size + 5);
      auto send = a->peer.send(Tag{1}, source.slice(1, size));
      EXPECT_EQ(must(b->worker.receive(Tag{1}, target.slice(3, size + 2))).size, size);
      must(send);
      EXPECT_TRUE(untouched(target.bytes().first(3)));
      EXPECT_TRUE(holds(target.bytes().subspan(3, size), size, 1));
      EXPECT_TRUE(untouched(target.bytes().last(2)));
      total += size;
    }
    return total;
  }

  void expect_rendezvous_by(const std::string& protocol) {
    const std::string name = "rendezvous " + protocol;
    for (const std::string& copy : ways_to_copy()) {
      SCOPED_TRACE("shm_copy=" + copy);
      connect({{"rendezvous_protocol", protocol}, {"rendezvous_threshold", "1"}, {"shm_copy", copy}});

      // Heap to heap goes first and alone, since only there does the way to copy decide the route.
      std::uint64_t total = send_each_size(Memory::heap, Memory::heap);
      if (protocol == "fragments") {
        EXPECT_GE(bytes_by(name, frames_route(lane())), total) << both_metrics();
      } else if (copy != "auto") {
        EXPECT_GE(bytes_by(name, "shm " + copy), total) << both_metrics();
      }

      total += send_each_size(Memory::heap, Memory::allocated);
      total += send_each_size(Memory::allocated, Memory::heap);
      total += send_each_size(Memory::allocated, Memory::allocated);
      EXPECT_EQ(used(a->peer.metrics(), name).bytes, total) << both_metrics();
      EXPECT_EQ(used(b->peer.metrics(), name).bytes, total) << both_metrics();
      for (const ProtocolMetrics& row : a->peer.metrics().protocols) {
        EXPECT_NE(row.route, "") << both_metrics();
        if (row.protocol != name || both_metrics().find("by the peer") != std::string::npos) continue;
        EXPECT_EQ(used(b->peer.metrics(), name, row.route).bytes, used(a->peer.metrics(), name, row.route).bytes)
            << both_metrics();
      }
      if (copy == "ring") {
        EXPECT_EQ(bytes_by("", "shm pull"), 0U) << both_metrics();
      }
    }
  }

  void put_and_read_back(Memory here, Memory there, std::size_t size) {
    const Region local = a->filled(here, size, 1);
    const Region target = b->memory(there, size);
    must(a->peer.put(local, a->import(target), {}, Completion::visible_at_target));
    EXPECT_TRUE(holds(target.bytes(), 1)) << here << " to " << there;
    clear(local.bytes());
    must(a->peer.read(local, a->import(target)));
    EXPECT_TRUE(holds(local.bytes(), 1)) << there << " to " << here;
  }
};

TEST_P(ForcedProtocol, DirectRendezvousGivesTheSameBytes) { expect_rendezvous_by("direct"); }

TEST_P(ForcedProtocol, RendezvousByReadGivesTheSameBytes) { expect_rendezvous_by("read"); }

TEST_P(ForcedProtocol, RendezvousInFragmentsGivesTheSameBytes) { expect_rendezvous_by("fragments"); }

TEST_P(ForcedProtocol, PutsAndReadsGiveTheSameBytesPackedOrNot) {
  for (const std::string packing : {"always", "never"}) {
    for (const std::string& copy : ways_to_copy()) {
      SCOPED_TRACE(::testing::Message{} << "packing=" << packing << " shm_copy=" << copy);
      connect({{"packing", packing}, {"shm_copy", copy}});
      put_and_read_back(Memory::heap, Memory::heap, large_size);
      for (const char* protocol : {"put", "read"}) {
        const auto bytes_on = [&](std::string_view route) { return used(a->peer.metrics(), protocol, route).bytes; };
        if (lane() != "shm") {
          EXPECT_EQ(bytes_on(frames_route(lane())), packing == "always" ? large_size : 0) << both_metrics();
        } else if (packing == "always" || copy == "ring") {
          EXPECT_EQ(bytes_on("shm ring"), large_size) << both_metrics();
        } else if (copy == "pull") {
          EXPECT_EQ(bytes_on("shm pull"), large_size) << both_metrics();
        }
      }
      for (const Memory here : all_memory) {
        for (const Memory there : all_memory) {
          for (const std::size_t size : small_and_large) put_and_read_back(here, there, size);
        }
      }
    }
  }
}

WEFT_ON_EVERY_LINK(ForcedProtocol);

}  // namespace
}  // namespace weft::test

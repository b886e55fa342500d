// When memory is registered: a region once, and a bare buffer not at all.
#include "rdma/support/verbs_pair.hpp"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

namespace weft::test {
namespace {

/// Anonymous pages, which can be swapped for new ones at the same address.
class MappedPages {
 public:
  explicit MappedPages(std::size_t size) : bytes_(map(nullptr, size, 0), size) {}
  MappedPages(const MappedPages&) = delete;
  MappedPages& operator=(const MappedPages&) = delete;
  ~MappedPages() { ::munmap(bytes_.data(), bytes_.size()); }

  void map_afresh() {
    ::munmap(bytes_.data(), bytes_.size());
    map(bytes_.data(), bytes_.size(), MAP_FIXED_NOREPLACE);
  }
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  static std::byte* map(void* address, std::size_t size, int flags) {
    void* pages = ::mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    if (pages == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return static_cast<std::byte*>(pages);
  }

  std::span<std::byte> bytes_;
};

class Registration : public VerbsPair {
 protected:
  /// Puts the bare `buffer` to `target`, and reads other bytes back into it.
  void put_and_read_back(std::span<std::byte> buffer, const Region& target, std::uint64_t seed) {
    const RemoteRegion remote = a->import(target);
    fill(buffer, seed);
    EXPECT_TRUE(succeeds(a->peer.put(buffer, remote, {}, Completion::visible_at_target)));
    EXPECT_TRUE(holds(target.bytes(), seed));
    fill(target.bytes(), seed + 1);
    EXPECT_TRUE(succeeds(a->peer.read(buffer, remote)));
    EXPECT_TRUE(holds(buffer, seed + 1));
  }
};

TEST_P(Registration, ARegionIsRegisteredOnceForEachDeviceHoweverItIsUsed) {
  constexpr std::size_t size = 512 * KiB;
  if (ports[0].limits.max_mw == 0) GTEST_SKIP() << "this card has no memory windows, so each key is a registration";
  connect_rails();
  const Region local = a->memory(Memory::heap, size);
  const Region target = b->memory(Memory::allocated, size);
  EXPECT_THAT(take_card_log().registrations, IsEmpty()) << "before any use";

  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    Grant grant = target.grant();
    fill(local.bytes(), seed);
    must(a->peer.put(local, a->import(grant), {}, Completion::visible_at_target));
    must(grant.revoke());
    clear(local.bytes());
    must(a->peer.read(local, a->import(target)));
    clear(target.bytes());
    Future<Message> received = b->worker.receive(Tag{seed}, target);
    must(a->peer.send(Tag{seed}, local));
    must(received);
    EXPECT_TRUE(holds(target.bytes(), seed));
  }
  // Another endpoint reaches it by the same registration.
  Guest& guest = add_peer();
  const Region copy = guest.memory(Memory::heap, size);
  must(guest.peer.read(copy, guest.import(target)));
  EXPECT_TRUE(holds(copy.bytes(), 3));

  const CardLog log = take_card_log();
  const auto once_on_each = AllOf(Not(IsEmpty()), Each(::testing::Pair(::testing::_, 1U)));
  EXPECT_THAT(log.registrations_of(local.bytes()), once_on_each);
  EXPECT_THAT(log.registrations_of(target.bytes()), once_on_each);
  EXPECT_EQ(a->worker.metrics().rdma.registrations, log.registrations_of(local.bytes()).size());
}

TEST_P(Registration, AForkedChildThatEndsItsCopiesLeavesTheParentsAlone) {
  constexpr std::size_t size = 512 * KiB;
  connect_rails();
  Region local = a->filled(Memory::heap, size, 1);
  Region target = b->memory(Memory::heap, size);
  Grant grant = target.grant();
  const RemoteRegion remote = a->import(grant);
  must(a->peer.put(local, remote, {}, Completion::visible_at_target));

  const pid_t child = ::fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    grant = {};
    target.release();
    local.release();
    ::_exit(0);
  }
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);

  fill(local.bytes(), 2);
  EXPECT_TRUE(succeeds(a->peer.put(local, remote, {}, Completion::visible_at_target)));
  EXPECT_TRUE(holds(target.bytes(), 2));
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U);
}

TEST_P(Registration, ASmallBareBufferIsCopied) {
  constexpr std::size_t size = 100 * KiB;
  connect_rails({{"packing", "never"}});
  const MappedPages buffer{size};
  put_and_read_back(buffer.bytes(), b->memory(Memory::heap, size), 1);
  EXPECT_THAT(take_card_log().registrations_of(buffer.bytes()), IsEmpty());
  EXPECT_EQ(a->peer.metrics().rdma.bytes_copied, 2 * size);
}

TEST_P(Registration, ALargeBareBufferThatIsCopiedGoesThroughFewBuffers) {
  constexpr std::size_t size = 4 * MiB;
  limit_cards({.has_on_demand_paging = false});
  connect_rails({{"paths", "1"}, {"max_rails", "1"}}, 1);
  const MappedPages buffer{size};
  const Region target = b->memory(Memory::heap, size);
  put_and_read_back(buffer.bytes(), target, 1);
  EXPECT_EQ(a->peer.metrics().rdma.bytes_copied, 2 * size);
  std::size_t of_buffers = 0;
  for (const CardLog::Registration& each : take_card_log().registrations)
    of_buffers += each.bytes.data() != target.bytes().data() ? each.bytes.size() : 0;
  EXPECT_LE(of_buffers, 2 * MiB);
}

// A registration that outlived its operation would still hold the old pages.
TEST_P(Registration, NewPagesAtAnOldAddressAreTheOnesThatMove) {
  connect_rails({{"paths", "1"}, {"max_rails", "1"}}, 1);
  for (const std::size_t size : {64 * KiB, 512 * KiB}) {
    const Region target = b->memory(Memory::heap, size);
    MappedPages buffer{size};
    for (const std::uint64_t seed : {10, 20}) {
      SCOPED_TRACE(std::to_string(size) + " bytes, pattern " + std::to_string(seed));
      put_and_read_back(buffer.bytes(), target, seed);
      buffer.map_afresh();

      fill(buffer.bytes(), seed + 2);
      Future<void> sent = a->peer.send(Tag{1}, buffer.bytes());
      EXPECT_TRUE(receives(b->worker, Tag{1}, size, seed + 2));
      must(sent);
      buffer.map_afresh();

      sent = b->peer.send(Tag{2}, target);
      must(a->worker.receive(Tag{2}, buffer.bytes()));
      must(sent);
      EXPECT_TRUE(holds(buffer.bytes(), seed + 1));
      buffer.map_afresh();
    }
  }
}

TEST_P(Registration, PagesThatCannotBeWrittenCanBeSentAndRead) {
  constexpr std::size_t size = MiB;
  connect_rails();
  const MappedPages constant{size};
  fill(constant.bytes(), 1);
  ASSERT_EQ(::mprotect(constant.bytes().data(), size, PROT_READ), 0);
  const Region target = b->memory(Memory::heap, size);
  must(a->peer.put(constant.bytes(), a->import(target), {}, Completion::visible_at_target));
  EXPECT_TRUE(holds(target.bytes(), 1));

  clear(target.bytes());
  const Region offered = a->context.register_read_only(constant.bytes());
  must(b->peer.read(target, b->import(offered)));
  EXPECT_TRUE(holds(target.bytes(), 1));
  EXPECT_EQ(a->peer.metrics().fallbacks + b->peer.metrics().fallbacks, 0U) << a->peer.explain() << b->peer.explain();
}

WEFT_ON_VERBS(Registration);

}  // namespace
}  // namespace weft::test

// Transfers whose sizes and offsets do not fit in 32 bits.
#include "support/traffic.hpp"

#include <algorithm>
#include <fstream>

namespace weft::test {
namespace {

constexpr std::size_t huge_size = 4 * GiB + MiB + 3;

/// What the machine has free, or the limit of this container if that is less.
std::size_t available_memory() {
  std::size_t available = 0;
  std::ifstream meminfo{"/proc/meminfo"};
  for (std::string word; meminfo >> word;) {
    if (word == "MemAvailable:" && meminfo >> available) available *= KiB;
  }
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    std::ifstream file{path};
    if (std::size_t limit = 0; file >> limit) available = std::min(available, limit);
  }
  return available;
}

using Above4GiBAlone = Pair;

// One case for all three, since faulting the memory in takes longer than moving it.
TEST_P(Above4GiBAlone, PutReadAndMessageMoveEveryByte) {
  if (sanitized) GTEST_SKIP() << "a sanitizer multiplies the 8 GiB that this needs";
  constexpr std::size_t needed = 2 * huge_size + 2 * GiB;
  if (const std::size_t available = available_memory(); available < needed) {
    GTEST_SKIP() << "needs " << needed / MiB << " MiB of memory, and " << available / MiB << " MiB are available";
  }
  constexpr std::chrono::seconds limit{150};
  const Region local = a->filled(Memory::heap, huge_size, 1);
  const Region target = b->memory(Memory::allocated, huge_size);
  const RemoteRegion remote = a->import(target);
  EXPECT_EQ(remote.size(), huge_size);

  ASSERT_TRUE(succeeds(wait(a->peer.put(local, remote, {}, Completion::visible_at_target), limit)));
  EXPECT_TRUE(holds(target.bytes(), 1));

  fill(target.bytes(), 2);
  ASSERT_TRUE(succeeds(wait(a->peer.read(local, remote), limit)));
  EXPECT_TRUE(holds(local.bytes(), 2));

  Bytes tail(small_size);
  must(a->peer.read(tail, remote.slice(huge_size - small_size, small_size)));
  EXPECT_TRUE(holds(tail, 2, huge_size - small_size));

  fill(local.bytes(), 3);
  auto send = a->peer.send(Tag{1}, local);
  EXPECT_EQ(wait(b->worker.receive(Tag{1}, target), limit).value().size, huge_size);
  EXPECT_TRUE(succeeds(send));
  EXPECT_TRUE(holds(target.bytes(), 3));
}

WEFT_ON_LINKS(Above4GiBAlone, links(Mode::inline_progress));

}  // namespace
}  // namespace weft::test

// Applies the atomics that peers have sent for words in this GPU's memory. Not part of the API.
//
// Only a kernel can do that atomically. The worker launches one, but a grid that fills the GPU and waits for a counter
// would keep it out for ever. So waiting threads do the same work, and a lock decides between them.
#pragma once

#include <weft/device/atomics.hpp>

namespace weft::device::detail {

/// False if another thread holds the lock.
WEFT_DEVICE bool try_drain(const Inbox& inbox) {
  if (compare_swap(&inbox.state->lock, 0, 1) != 0) return false;
  // Acquire: sees the entries that the workers wrote before.
  const std::uint64_t end = load_acquire(inbox.posted);
  std::uint64_t next = load_relaxed(inbox.applied);
  const bool has_work = next != end;
  WEFT_ROLLED
  for (; next != end; ++next) {
    const InboxEntry entry = inbox.entries[next % Inbox::capacity];
    std::uint64_t before = 0;
    if (entry.kind == InboxEntry::add) before = add_release(entry.word, entry.operand, Scope::gpu);
    if (entry.kind == InboxEntry::swap) before = swap_release(entry.word, entry.operand);
    if (entry.kind == InboxEntry::compare_swap) before = compare_swap(entry.word, entry.expected, entry.operand);
    *entry.result = before;
  }
  // Release: publishes the results to the workers.
  if (has_work) store_release(inbox.applied, end, Scope::system);
  store_release(&inbox.state->lock, 0, Scope::gpu);
  return true;
}

/// Between them, the waiting threads ask the host this often.
inline constexpr std::uint64_t ask_every_ns = 20'000;

/// For every thread that waits or polls.
WEFT_DEVICE void help(const Inbox& inbox) {
  if (inbox.state != nullptr && is_due(inbox.state->helped_at_ns, ask_every_ns)) try_drain(inbox);
}

}  // namespace weft::device::detail

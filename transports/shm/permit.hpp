// Writes that another process can stop, even while the writing thread stands still.
//
// A check before a copy is not enough: the thread may be stopped right after it, and go on hours later. So the check
// and a short piece of the copy are one restartable sequence (see rseq(2)). If the kernel takes the thread off its
// core inside the sequence, or gives it a signal, the thread goes on at the check. The other process withdraws the
// permit, and waits only for a thread that is running now: see grace_period.hpp.
#pragma once

#include <sys/uio.h>

#include "transports/api/lane.hpp"

namespace weft::detail::shm {

/// Whether this thread has restartable sequences: on x86-64, from glibc 2.35 on, if the kernel allows them.
bool can_restart() noexcept;

/// Two words in shared memory by which the peer allows an access. Once it has stopped holding, it never holds again.
class Permit {
 public:
  /// It holds while the 32 bits at `word` are `expected`, and `is_closed` is 0.
  Permit(const void* word, std::uint32_t expected, const std::atomic<std::uint8_t>& is_closed) noexcept
      : word_(static_cast<const std::uint32_t*>(word)), is_closed_(&is_closed), expected_(expected) {}

  /// Sequentially consistent, like `PublicTable::is_live`.
  [[nodiscard]] bool holds() const noexcept {
    return __atomic_load_n(word_, __ATOMIC_SEQ_CST) == expected_ && *is_closed_ == 0;
  }

  // These three need `can_restart`.
  /// False if the permit ended before all was copied.
  bool copy(std::byte* to, const std::byte* from, std::size_t size, bool is_streaming) const noexcept;
  /// False if the permit had ended, and then the word is unchanged.
  bool apply(std::byte* word, const AtomicRequest& request, std::uint64_t& before) const noexcept;
  /// `process_vm_readv`, which a stop does not interrupt. Gives the count of bytes or the negated `errno`, which is
  /// ECANCELED if the permit had ended.
  [[nodiscard]] long pull(int process, std::span<const iovec> local, std::span<const iovec> remote) const noexcept;

 private:
  template <bool IsStreaming>
  bool copy_lines(std::byte* to, const std::byte* from, std::size_t size) const noexcept;
  bool copy_piece(std::byte* to, const std::byte* from, std::size_t size, bool is_streaming) const noexcept;

  const std::uint32_t* word_;
  const std::atomic<std::uint8_t>* is_closed_;
  std::uint32_t expected_;
};

}  // namespace weft::detail::shm

// Sends a socket's bulk data to a peer on this host from a ring of pages that the kernel only refers to.
//
// For a plain send the kernel clears and fills pages that the peer's core has just read, and each store waits for that
// core to give its line up: between two dies that is a quarter of the speed. The ring is filled by streaming stores,
// which wait for nobody. It only ever holds bytes for this peer, so whatever the kernel still refers to after a cancel,
// a revoke or a close is nothing that a plain send would not have given it.
#pragma once

#include <optional>

#include "engine/memory/mapping.hpp"
#include "engine/runtime/event_loop.hpp"
#include "transports/net/iovecs.hpp"

namespace weft::detail::tcp {

/// Positions count the socket's bytes, however they were sent. A byte's position is also its place in the ring.
class Splicer : Immovable {
 public:
  /// A reader says how far it has come after so many bytes. One that never does gets only plain sends.
  static constexpr std::uint64_t bytes_per_report = mib;
  /// A smaller send is not worth the further system calls.
  static constexpr std::size_t least = 60 * kib;

  Splicer(EventLoop& loop, int socket) noexcept : loop_(loop), socket_(socket) {}

  /// The peer has read up to a position with these low bits. One beyond `sent` is ignored.
  void on_read(std::uint32_t position, std::uint64_t sent) noexcept {
    const std::uint32_t more = position - static_cast<std::uint32_t>(read_);
    if (more <= sent - read_) read_ += more;
  }

  /// Gives how many of the `size` bytes in `pieces` the socket took. After 0, a plain send works or finds out why not.
  std::size_t send(std::uint64_t position, std::span<const iovec> pieces, std::size_t size);

 private:
  /// A process has only a few, since each takes megabytes and two descriptors.
  struct Ring : Immovable {
    /// Throws if there is none to be had.
    Ring();
    ~Ring();

    Mapping pages;
    Fd pipe_out;
    Fd pipe_in;
  };

  bool has_ring(std::size_t size);
  std::size_t pass_on(std::uint64_t position, std::size_t size);
  void review();

  EventLoop& loop_;
  int socket_;
  bool is_refused_ = false;
  std::uint64_t read_ = 0;
  std::uint64_t recent_bytes_ = 0;  // In large sends, since the last review or the last try for a ring.
  std::optional<Ring> ring_;
  Timer review_{Callback::to<&Splicer::review>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::tcp

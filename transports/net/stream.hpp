// A reliable, ordered stream of bytes that never blocks: a socket, or TLS over one.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>

#include "engine/runtime/event_loop.hpp"
#include "transports/net/sockets.hpp"
#include "transports/tls/session.hpp"

namespace weft::detail {

/// One call moves a whole list of buffers, straight from or into the caller's memory. A stream keeps no pointer to that
/// memory after the call, because the memory may be revoked at any time between calls.
class Stream : Immovable {
 public:
  enum class Status : std::uint8_t { ok, would_block, ended, failed };
  struct Result {
    Status status = Status::ok;
    int error = 0;          ///< The `errno` value, if the call failed. `EBADMSG` says that bytes were changed.
    std::size_t bytes = 0;  ///< Above zero exactly if the status is `ok`.
  };

  virtual ~Stream() = default;

  /// Fills the front of `buffers`, which must not be empty. `ended` means that the peer has closed the stream.
  virtual Result read(std::span<const iovec> buffers) = 0;
  /// Takes bytes from the front of `buffers`, and delivers those that it took without any further call of this. The
  /// next call may offer other bytes than those that were left.
  virtual Result write(std::span<const iovec> buffers) = 0;

  /// Each asks for one call of the stream's `on_ready` callback, when `read` or `write` can make progress.
  virtual void await_readable() = 0;
  virtual void await_writable() = 0;

  /// Makes `read` report the end once it has delivered what has already arrived.
  virtual void shut_down_reads() noexcept = 0;
  /// Bytes that the stream itself still holds for sending count as unacknowledged.
  [[nodiscard]] virtual SocketHealth health() const noexcept = 0;
  /// How many of the bytes that `write` took last may not have reached the kernel. They do only while the loop runs,
  /// and `on_ready` is called then.
  [[nodiscard]] std::size_t held() const noexcept { return held_; }

 protected:
  std::size_t held_ = 0;
};

/// The stream that passes its bytes to the socket unchanged.
std::unique_ptr<Stream> make_socket_stream(EventLoop& loop, Fd socket, Callback on_ready);
/// The stream that encrypts. The session's handshake is over.
std::unique_ptr<Stream> make_tls_stream(EventLoop& loop, Fd socket, std::unique_ptr<TlsSession> session,
                                        Callback on_ready);

}  // namespace weft::detail

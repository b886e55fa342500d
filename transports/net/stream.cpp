// The stream over a plain socket.
#include "transports/net/stream.hpp"

#include <sys/socket.h>

#include <cerrno>

namespace weft::detail {
namespace {

class SocketStream final : public Stream {
 public:
  SocketStream(EventLoop& loop, Fd socket, Callback on_ready)
      : socket_(std::move(socket)), watch_(loop, socket_.get(), on_ready) {}

  // A single buffer goes through `recv` or `send`, which spare the kernel from copying a header and a list.
  Result read(std::span<const iovec> buffers) override {
    msghdr message = message_of(buffers);
    const Result result =
        result_of(buffers.size() == 1 ? ::recv(socket_.get(), buffers[0].iov_base, buffers[0].iov_len, flags)
                                      : ::recvmsg(socket_.get(), &message, flags));
    if (result.bytes != 0) watch_.note_polled();
    return result;
  }

  Result write(std::span<const iovec> buffers) override {
    if (buffers.size() == 1) return result_of(::send(socket_.get(), buffers[0].iov_base, buffers[0].iov_len, flags));
    const msghdr message = message_of(buffers);
    return result_of(::sendmsg(socket_.get(), &message, flags));
  }

  void await_readable() override { watch_.await_readable(); }
  void await_writable() override { watch_.await_writable(); }
  void shut_down_reads() noexcept override { ::shutdown(socket_.get(), SHUT_RD); }
  [[nodiscard]] SocketHealth health() const noexcept override { return health_of(socket_.get()); }

 private:
  static constexpr int flags = MSG_DONTWAIT | MSG_NOSIGNAL;

  static msghdr message_of(std::span<const iovec> buffers) noexcept {
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(buffers.data());  // The kernel only reads the list.
    message.msg_iovlen = buffers.size();
    return message;
  }

  static Result result_of(ssize_t count) noexcept {
    if (count > 0) return {.bytes = static_cast<std::size_t>(count)};
    if (count == 0) return {Status::ended};
    return errno == EAGAIN || errno == EINTR ? Result{Status::would_block} : Result{Status::failed, errno};
  }

  Fd socket_;
  Watch watch_;
};

}  // namespace

std::unique_ptr<Stream> make_socket_stream(EventLoop& loop, Fd socket, Callback on_ready) {
  return std::make_unique<SocketStream>(loop, std::move(socket), on_ready);
}

}  // namespace weft::detail

// The stream that encrypts. Many records share each system call, in both directions.
#include <weft/result.hpp>

#include <cerrno>

#include "transports/net/stream.hpp"

namespace weft::detail {
namespace {

/// Cuts a list of buffers into the contents of records, and joins small buffers so that records are full.
class RecordCutter {
 public:
  explicit RecordCutter(std::span<const iovec> buffers) noexcept : buffers_(buffers) { drop(0); }

  [[nodiscard]] bool is_done() const noexcept { return front_.empty(); }

  /// The result lasts until the next call.
  Bytes next() noexcept {
    if (front_.size() >= joined_.size() || buffers_.empty()) return drop(joined_.size());
    std::byte* end = joined_.data();
    for (std::byte* const full = end + joined_.size(); end != full && !is_done();)
      end = put_bytes(end, drop(static_cast<std::size_t>(full - end)));
    return {joined_.data(), end};
  }

 private:
  /// Takes up to `most` bytes off the first buffer.
  Bytes drop(std::size_t most) noexcept {
    const Bytes taken = front_.first(std::min(most, front_.size()));
    for (front_ = front_.subspan(taken.size()); front_.empty() && !buffers_.empty(); buffers_ = buffers_.subspan(1))
      front_ = {static_cast<const std::byte*>(buffers_.front().iov_base), buffers_.front().iov_len};
    return taken;
  }

  Bytes front_;
  std::span<const iovec> buffers_;  // Those after `front_`.
  std::array<std::byte, TlsSession::max_record> joined_;
};

class TlsStream final : public Stream, TlsSession::Wire {
 public:
  TlsStream(EventLoop& loop, Fd socket, std::unique_ptr<TlsSession> session, Callback on_ready)
      : socket_(make_socket_stream(loop, std::move(socket), Callback::to<&TlsStream::on_socket_ready>(this))),
        session_(std::move(session)),
        on_ready_(on_ready) {
    session_->attach(*this);
  }

  Result read(std::span<const iovec> buffers) override {
    std::size_t total = 0;
    bool may_receive = true;
    for (const iovec& buffer : buffers) {
      for (std::span room{static_cast<std::byte*>(buffer.iov_base), buffer.iov_len}; !room.empty();) {
        if (!has_input() && !(std::exchange(may_receive, false) && receive())) return outcome(total, read_end_);
        const auto count = attempt([&] { return session_->read(room); });
        if (!count) return outcome(total, read_end_ = write_end_ = {Status::failed, EBADMSG});
        room = room.subspan(*count);
        total += *count;
      }
    }
    return {.bytes = total};
  }

  Result write(std::span<const iovec> buffers) override {
    if (output_.size() == 0) output_ = Block{output_size};
    RecordCutter records{buffers};
    std::size_t total = 0;
    while (send_held() && !records.is_done()) {
      while (!records.is_done() && output_size - output_end_ >= TlsSession::max_record + TlsSession::max_overhead) {
        const Bytes record = records.next();
        if (!attempt([&] { session_->write(record); })) return read_end_ = write_end_ = {Status::failed, EBADMSG};
        held_ += record.size();
      }
      total += held_;
      overhead_ += output_end_ - held_;
    }
    return outcome(total, write_end_);
  }

  void await_readable() override {
    if (unread_.empty()) input_ = {};
    if (output_end_ == 0) output_ = {};
    socket_->await_readable();
  }
  void await_writable() override { socket_->await_writable(); }
  void shut_down_reads() noexcept override { socket_->shut_down_reads(); }

  [[nodiscard]] SocketHealth health() const noexcept override {
    SocketHealth health = socket_->health();
    if (write_end_.status == Status::would_block) health.unacknowledged_bytes += output_end_ - output_begin_;
    health.overhead_bytes = overhead_;
    return health;
  }

 private:
  // Both stay in a core's own cache between the cipher and the kernel's copy.
  static constexpr std::size_t input_size = 256 * kib, output_size = 256 * kib;

  static Result outcome(std::size_t total, const Result& otherwise) noexcept {
    return total != 0 ? Result{.bytes = total} : otherwise;
  }

  [[nodiscard]] bool has_input() const noexcept {
    return read_end_.status == Status::would_block && (!unread_.empty() || session_->has_unread());
  }

  bool receive() {
    if (read_end_.status != Status::would_block) return false;
    if (input_.size() == 0) input_ = Block{input_size};
    const iovec room{input_.data(), input_.size()};
    const Result result = socket_->read({&room, 1});
    unread_ = input_.bytes().first(result.bytes);
    if (result.status != Status::ok) read_end_ = result;
    return result.status == Status::ok;
  }

  /// True if nothing is left. Otherwise the rest leaves when the socket has room.
  bool send_held() {
    if (write_end_.status != Status::would_block) return false;
    if (output_end_ == 0) return true;
    const iovec rest{output_.data() + output_begin_, output_end_ - output_begin_};
    const Result result = socket_->write({&rest, 1});
    output_begin_ += result.bytes;
    if (output_begin_ == output_end_) {
      output_begin_ = output_end_ = held_ = 0;
      return true;
    }
    if (result.status == Status::failed) {
      write_end_ = result;
      socket_->shut_down_reads();
    } else {
      socket_->await_writable();
    }
    return false;
  }

  void on_socket_ready() {
    send_held();
    on_ready_();
  }

  std::size_t pull(std::span<std::byte> room) noexcept override {
    const Bytes taken = unread_.first(std::min(room.size(), unread_.size()));
    put_bytes(room.data(), taken);
    unread_ = unread_.subspan(taken.size());
    return taken.size();
  }

  bool push(Bytes bytes) noexcept override {
    if (!fits(output_end_, bytes.size(), output_.size())) return false;
    put_bytes(output_.data() + output_end_, bytes);
    output_end_ += bytes.size();
    return true;
  }

  std::unique_ptr<Stream> socket_;
  std::unique_ptr<TlsSession> session_;
  Callback on_ready_;
  // What each direction reports when it can move nothing. An end or a failure stays.
  Result read_end_{Status::would_block};
  Result write_end_{Status::would_block};

  Block input_;
  Bytes unread_;
  Block output_;
  std::size_t output_begin_ = 0;
  std::size_t output_end_ = 0;
  std::uint64_t overhead_ = 0;
};

}  // namespace

std::unique_ptr<Stream> make_tls_stream(EventLoop& loop, Fd socket, std::unique_ptr<TlsSession> session,
                                        Callback on_ready) {
  return std::make_unique<TlsStream>(loop, std::move(socket), std::move(session), on_ready);
}

}  // namespace weft::detail

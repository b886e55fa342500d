// Filling the ring, and handing its pages to the socket through a pipe.
#include "transports/tcp/splicer.hpp"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "engine/support/copy.hpp"

namespace weft::detail::tcp {
namespace {

constexpr std::size_t ring_size = 4 * mib;
constexpr std::size_t pipe_size = 512 * kib;
constexpr unsigned most_rings = 8;  // Workers that look at the count at the same moment may each add one.
constinit std::atomic<unsigned> rings{0};

/// A socket gets a ring once it has sent a ringful in this time, and keeps it while it goes on so.
constexpr std::chrono::milliseconds review_period{250};

/// Where `size` bytes at `position` lie. The second is empty unless they wrap.
std::array<iovec, 2> stretches_of(const Mapping& ring, std::uint64_t position, std::size_t size) noexcept {
  const std::size_t first = std::min(size, ring_size - position % ring_size);
  return {{{ring.data() + position % ring_size, first}, {ring.data(), size - first}}};
}

void fill(const Mapping& ring, std::uint64_t position, std::span<const iovec> pieces) {
  for (const iovec& piece : pieces) {
    const auto* from = static_cast<const std::byte*>(piece.iov_base);
    for (const iovec& to : stretches_of(ring, position, piece.iov_len)) {
      copy_payload(static_cast<std::byte*>(to.iov_base), from, to.iov_len, {.is_streaming = true});
      from += to.iov_len;
    }
    position += piece.iov_len;
  }
  finish_streaming();
}

}  // namespace

Splicer::Ring::Ring() : pages(Mapping::of_huge_pages(ring_size)) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) throw_system_error("create a pipe");
  pipe_out = Fd{ends[0]};
  pipe_in = Fd{ends[1]};
  if (::fcntl(pipe_in.get(), F_SETPIPE_SZ, pipe_size) < 0) throw_system_error("enlarge a pipe");
  ++rings;
}

Splicer::Ring::~Ring() { --rings; }

bool Splicer::has_ring(std::size_t size) {
  if (!review_.is_set()) loop_.set(review_, review_period);
  recent_bytes_ += size;
  if (!ring_ && recent_bytes_ >= ring_size && read_ != 0 && rings < most_rings && !attempt([&] { ring_.emplace(); }))
    recent_bytes_ = 0;
  return ring_.has_value();
}

void Splicer::review() {
  if (std::exchange(recent_bytes_, 0) < ring_size) return ring_.reset();
  loop_.set(review_, review_period);
}

std::size_t Splicer::send(std::uint64_t position, std::span<const iovec> pieces, std::size_t size) {
  if (is_refused_ || !has_ring(size) || position + size - read_ > ring_size) return 0;
  fill(ring_->pages, position, pieces);
  const QuietWrites quiet;
  const std::size_t step = size / (size / (pipe_size - 64 * kib) + 1) + 1;  // Equal ones leave no small rest.
  std::size_t sent = 0;
  for (std::size_t end = 0; sent == end && end < size && ring_;) {
    end = std::min(end + step, size);
    sent += pass_on(position + sent, end - sent);
  }
  return sent;
}

/// Gives the bytes that the socket took, and leaves the pipe empty or the ring gone.
std::size_t Splicer::pass_on(std::uint64_t position, std::size_t size) {
  auto stretches = stretches_of(ring_->pages, position, size);
  const ssize_t piped = ::vmsplice(ring_->pipe_in.get(), stretches.data(), stretches.size(), SPLICE_F_NONBLOCK);
  ssize_t sent = -1;
  if (piped > 0) sent = ::splice(ring_->pipe_out.get(), nullptr, socket_, nullptr, size, SPLICE_F_NONBLOCK);
  if (sent < 0 && errno != EAGAIN && errno != EINTR) {
    // The system forbids these calls, or the socket has failed.
    is_refused_ = true;
    ring_.reset();
    return 0;
  }
  const auto taken = static_cast<std::size_t>(std::max<ssize_t>(sent, 0));
  if (const ssize_t left = piped - static_cast<ssize_t>(taken); left > 0) {
    // What the socket left goes back to its place in the ring, where it is of no more use.
    stretches = stretches_of(ring_->pages, position + taken, static_cast<std::size_t>(left));
    if (::readv(ring_->pipe_out.get(), stretches.data(), stretches.size()) != left) ring_.reset();
  }
  return taken;
}

}  // namespace weft::detail::tcp

// The numbered records that a tcp lane has sent. They lie back to back, so that one system call sends many, and stay
// until the peer has acknowledged them, so that another socket can send them again.
#pragma once

#include "engine/support/containers.hpp"
#include "transports/tcp/record.hpp"

namespace weft::detail::tcp {

class RetransmitLog {
 public:
  /// Adds a record, and returns where its `size` bytes go.
  std::byte* append(Record::Type type, std::size_t size, std::uint32_t acknowledged) {
    const std::size_t whole = sizeof(Record) + size;
    if (pages_.empty() || pages_.back().used + whole > page_size) pages_.push_back({Block{page_size}, written_, 0, 0});
    Page& page = pages_.back();
    const Record head{
        .type = type, .size = static_cast<std::uint32_t>(size), .number = next_number_++, .acknowledged = acknowledged};
    std::byte* body = put_bytes(page.block.data() + page.used, bytes_of(head));
    page.used += whole;
    page.end_number = next_number_;
    written_ += whole;
    return body;
  }

  /// Positions count bytes from the lane's start.
  [[nodiscard]] std::uint64_t written() const noexcept { return written_; }
  [[nodiscard]] std::uint64_t sent() const noexcept { return sent_; }
  [[nodiscard]] std::uint64_t unsent() const noexcept { return written_ - sent_; }
  [[nodiscard]] bool is_acknowledged() const noexcept { return pages_.empty(); }

  /// Whether more frames have to wait for the peer's acknowledgement.
  [[nodiscard]] bool is_full() const noexcept { return kept() + max_frame > most_kept; }
  /// The lane's control records are added even to a full log. Only a peer that provokes them without end overfills it.
  [[nodiscard]] bool is_overfull() const noexcept { return kept() > most_kept + 2 * mib; }
  [[nodiscard]] std::uint32_t next_number() const noexcept { return next_number_; }
  [[nodiscard]] bool has_made(std::uint32_t count) const noexcept { return !is_before(next_number_, count); }

  void gather_unsent(PoolVector<iovec>& pieces, std::uint64_t room) const {
    for (const Page& page : pages_) {
      const std::uint64_t skip = sent_ > page.start ? sent_ - page.start : 0;
      if (skip >= page.used || room == 0 || pieces.size() == max_iovecs) continue;
      pieces.push_back({page.block.data() + skip, std::min(page.used - skip, room)});
      room -= pieces.back().iov_len;
    }
  }
  void mark_sent(std::uint64_t bytes) noexcept { sent_ += bytes; }

  void acknowledge(std::uint32_t count) {
    if (is_before(acknowledged_, count)) acknowledged_ = count;
    // A page that is being sent again stays, or its socket would be left in mid-record.
    const auto is_needed = [&](const Page& page) {
      return is_before(acknowledged_, page.end_number) || page.start + page.used > sent_;
    };
    if (!pages_.empty() && !is_needed(pages_.front()))
      pages_.erase(pages_.begin(), std::ranges::find_if(pages_, is_needed));
  }

  /// Makes everything that may be unacknowledged unsent again, for a new socket. The peer drops what it already has.
  void rewind() noexcept { sent_ = pages_.empty() ? written_ : pages_.front().start; }

 private:
  static constexpr std::size_t page_size = 256 * kib;
  static constexpr std::uint64_t most_kept = 64 * mib;
  static_assert(sizeof(Record) + max_frame <= page_size);

  struct Page {
    Block block;
    std::uint64_t start;
    std::size_t used;
    std::uint32_t end_number;
  };

  [[nodiscard]] std::uint64_t kept() const noexcept { return pages_.empty() ? 0 : written_ - pages_.front().start; }

  PoolVector<Page> pages_;
  std::uint64_t written_ = 0;
  std::uint64_t sent_ = 0;
  std::uint32_t next_number_ = 0;
  std::uint32_t acknowledged_ = 0;
};

}  // namespace weft::detail::tcp

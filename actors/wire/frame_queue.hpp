// Frames that wait for room in their lane. They lie back to back, so a long queue takes little more than its bytes.
#pragma once

#include <algorithm>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

class FrameQueue : Immovable {
 public:
  ~FrameQueue() { clear(); }

  [[nodiscard]] bool empty() const noexcept { return is_empty(pages_); }

  [[gnu::noinline]] void push(Bytes frame) {
    const auto size = static_cast<Size>(frame.size());
    const std::size_t whole = sizeof size + size;
    if (empty() || pages_.back().end + whole > pages_.back().block.size())
      pages_.push_back(*new Page{{}, {}, Block{std::max(whole, page_size)}, 0, 0});
    Page& page = pages_.back();
    put_bytes(put_bytes(page.block.data() + page.end, bytes_of(size)), frame);
    page.end += whole;
  }

  [[nodiscard]] Bytes front() const noexcept {
    const Page& page = pages_.front();
    Size size = 0;
    std::memcpy(&size, page.block.data() + page.begin, sizeof size);
    return {page.block.data() + page.begin + sizeof size, size};
  }

  void pop() noexcept {
    Page& page = pages_.front();
    page.begin += sizeof(Size) + front().size();
    if (page.begin == page.end) pages_.pop_front_and_dispose(std::default_delete<Page>{});
  }

  void clear() noexcept { pages_.clear_and_dispose(std::default_delete<Page>{}); }

 private:
  using Size = std::uint32_t;
  static constexpr std::size_t page_size = kib;

  struct Page : Link<Page>, Pooled {
    Block block;
    std::size_t begin;
    std::size_t end;
  };

  List<Page> pages_;
};

}  // namespace weft::detail

// The arguments of a kernel's operation, and their checks.
#pragma once

#include <weft/device/handles.hpp>

namespace weft::device {

/// Bytes of one element.
struct Part {
  std::uint32_t element = 0;
  std::uint64_t local_offset = 0;
  std::uint64_t remote_offset = 0;
  std::uint64_t size = 0;
};

/// An aligned 8-byte word in an element's remote slice, and what to add to it. `Counter{}` is none.
struct Counter {
  static constexpr std::uint32_t none = ~std::uint32_t{0};
  std::uint32_t element = none;
  std::uint64_t amount = 1;
  std::uint64_t offset = 0;
};

/// Filled by a call, for `test` and `wait`. Its fields are not part of the API.
struct Request {
  std::uint64_t end = 0;       ///< In the channel's queue, or 0.
  std::uint64_t grid_tag = 0;  ///< Not 0 while other blocks may still be at work.
  std::uint32_t channel = 0;
  std::uint32_t peer_status = 0;
  Status status = Status::ok;
};

/// How an operation is posted.
struct Options {
  /// Any value: it is taken modulo the number of channels.
  std::uint32_t channel = 0;
  /// Has the device actor send it as soon as it sees it. Without, it may wait 10 microseconds for more.
  bool no_delay = false;
  /// If it is given, the call fills it in for `test` and `wait`.
  Request* request = nullptr;
};

namespace detail {

WEFT_DEVICE bool fits(std::uint64_t offset, std::uint64_t length, std::uint64_t size) {
  return offset <= size && length <= size - offset;
}

WEFT_DEVICE Status check(const Counter& counter, const Element& element) {
  if (!fits(counter.offset, sizeof(std::uint64_t), element.remote_size)) return Status::out_of_bounds;
  return (element.misalignment + counter.offset) % sizeof(std::uint64_t) == 0 ? Status::ok : Status::misaligned;
}

WEFT_DEVICE Status check(const Part& part, const Element& element) {
  if (element.local == nullptr) return Status::no_local_memory;
  return fits(part.local_offset, part.size, element.local_size) &&
                 fits(part.remote_offset, part.size, element.remote_size)
             ? Status::ok
             : Status::out_of_bounds;
}

/// What a call moves: the parts in an array, or with none, every element but the counter's.
struct Parts {
  const Part* chosen;
  std::uint32_t count;

  [[nodiscard]] WEFT_DEVICE Part at(std::uint32_t index, const List& list, const Counter& counter) const {
    if (chosen != nullptr) return chosen[index];
    if (index >= counter.element) ++index;
    return {index, 0, 0, list.elements[index].remote_size};
  }
};

WEFT_DEVICE Status check(const List& list, const Parts& parts, std::uint32_t index, const Counter& counter) {
  const Part part = parts.at(index, list, counter);
  if (part.element >= list.size()) return Status::bad_index;
  const Element& element = list.elements[part.element];
  if (parts.chosen == nullptr && element.local != nullptr && element.local_size != element.remote_size)
    return Status::length_mismatch;
  if (const Status status = check(part, element); status != Status::ok) return status;
  const bool is_apart = counter.element != Counter::none && list.elements[counter.element].link != element.link;
  return is_apart ? Status::mixed_peers : Status::ok;
}

}  // namespace detail
}  // namespace weft::device

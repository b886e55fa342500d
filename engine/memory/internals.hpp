// The library's way into the private parts of public handles. Templates keep it from depending on any of them.
#pragma once

#include <cstddef>

namespace weft::detail {

struct Internals {
  static auto& state(auto& handle) noexcept { return handle.state_; }
  static auto& core(auto& handle) noexcept { return handle.core_; }
  static auto& peer(auto& endpoint) noexcept { return endpoint.peer_; }
  static auto& context(auto& metadata) noexcept { return metadata.context_; }
  static auto& places(auto& metadata) noexcept { return metadata.places_; }
  static auto& message(auto& claim) noexcept { return claim.message_; }
  static auto& arrival(auto& claim) noexcept { return claim.arrival_; }

  /// Of a buffer or of indices.
  static const void* data(const auto& view) noexcept { return view.data_; }
  static auto* region(const auto& buffer) noexcept { return buffer.region_; }
  static std::size_t offset(const auto& buffer) noexcept { return buffer.offset_; }
  static bool is_wide(const auto& indices) noexcept { return indices.wide_; }
  static bool is_signed(const auto& indices) noexcept { return indices.signed_; }

  static auto dimension(const auto& choice) noexcept { return choice.dimension_; }
  static bool is_list(const auto& choice) noexcept { return choice.is_list_; }
  static auto& indices(const auto& choice) noexcept { return choice.indices_; }
  static auto range(const auto& choice) noexcept { return choice.range_; }

  /// Of a key: sets its size, and returns its bytes.
  static std::byte* resize(auto& value, std::size_t size) noexcept {
    value.size_ = size;
    return value.bytes_.data();
  }

  static bool is_set(const auto& signal) noexcept { return signal.kind_ != decltype(signal.kind_)::none; }
  static bool is_note(const auto& signal) noexcept { return signal.kind_ == decltype(signal.kind_)::note; }
  static auto& counter(const auto& signal) noexcept { return signal.counter_; }
  static auto number(const auto& signal) noexcept { return signal.number_; }
  static auto& note(auto& signal_or_note) noexcept { return signal_or_note.note_; }
};

}  // namespace weft::detail

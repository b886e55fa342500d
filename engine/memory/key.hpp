// What a key says, and its form as bytes.
#pragma once

#include <weft/memory.hpp>

#include <array>
#include <string>

#include "engine/support/containers.hpp"

namespace weft::detail {

/// Random, and new for each life of a context.
using ContextId = std::array<std::uint64_t, 2>;

enum class MemoryKind : std::uint8_t { heap, shared, cuda };
inline constexpr std::size_t memory_kinds = 3;

struct Location {
  MemoryKind kind = MemoryKind::heap;
  std::uint8_t device = 0;  ///< Which GPU.

  [[nodiscard]] bool is_gpu() const noexcept { return kind == MemoryKind::cuda; }
  /// Whether both may stand on one side of a list: all host memory may, and the memory of one GPU.
  [[nodiscard]] bool mixes_with(Location other) const noexcept {
    return is_gpu() == other.is_gpu() && (!is_gpu() || device == other.device);
  }
  [[nodiscard]] std::string name() const;
};

/// Names one entry of a context's key table, and proves the right to use it.
struct Handle {
  std::uint32_t slot = 0;
  std::uint32_t generation = 0;  ///< Odd while the entry lives, so the default names nothing.
  std::uint64_t secret = 0;

  /// Tells entries apart without giving access to them.
  [[nodiscard]] std::uint64_t id() const noexcept { return (std::uint64_t{generation} << 32U) | slot; }
  explicit operator bool() const noexcept { return generation != 0; }
  friend bool operator==(const Handle&, const Handle&) = default;
};
static_assert(sizeof(Handle) == 16);

constexpr bool allows(Access granted, Access wanted) noexcept {
  return (static_cast<unsigned>(wanted) & ~static_cast<unsigned>(granted)) == 0;
}
const char* access_name(Access access) noexcept;

struct KeyFields {
  ContextId context{};
  Handle handle;
  std::uint64_t size = 0;
  Access access = Access::none;
  Location location;
  bool is_grant = false;
  std::uint8_t misalignment = 0;  ///< Of the first byte, from a multiple of 8.
  std::uint64_t address = 0;      ///< Of the first byte, in its owner's address space.
};

/// Guards keys and metadata against damage, and not against forgery.
std::uint32_t checksum(Bytes bytes);

Key encode_key(const KeyFields& fields);
/// Takes the bytes or the text. Throws `Errc::invalid_key`.
KeyFields decode_key(Bytes bytes);

}  // namespace weft::detail

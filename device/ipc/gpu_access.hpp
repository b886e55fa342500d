// What a key table says of a key, and where the memory behind it is for one of this process's GPUs.
#pragma once

#include "device/ipc/import.hpp"

namespace weft::detail::cuda {

/// A copy of a public entry.
struct KeyView {
  static KeyView of(const PublicTable& keys, const Handle& key, Access access) noexcept;

  Refusal refusal = Refusal::gone;
  Sharing sharing = Sharing::other;
  std::uint8_t device = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::uint64_t offset = 0;
  std::uint64_t allocation = 0;  ///< Its id, or that of a memory file. 0 for other host memory.
  std::uint64_t first_buffer = 0;
};

struct GpuAccess : Reachability {
  enum class State : std::uint8_t { mapped, asked_for, unmappable, refused };

  State state = State::refused;
  Refusal refusal = Refusal::gone;
  std::string reason;  ///< Why it is unmappable.
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  std::shared_ptr<Import> import;           ///< Keeps it mapped. Null for GPU memory of this process.
  std::optional<GpuAllocation> in_process;  ///< For that, where its allocation begins.

  static GpuAccess mapped(std::byte* data, std::uint64_t size, const Reachability& how);
  static GpuAccess asked_for();
  static GpuAccess unmappable(std::string reason);
  static GpuAccess refused(Refusal refusal);
};

/// For GPU memory behind a key table of this very process, whose addresses hold as they are. Access from another GPU is
/// arranged on the mapping thread: after `asked_for`, try again when a task of that has ended.
GpuAccess reach_in_process(const KeyView& view, std::uint8_t device);

}  // namespace weft::detail::cuda

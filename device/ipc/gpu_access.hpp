// Where the memory behind a key is for one of this process's GPUs.
#pragma once

#include "device/ipc/import.hpp"
#include "engine/memory/key_table.hpp"

namespace weft::detail::cuda {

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

/// `view` has passed its check. For GPU memory behind a key table of this very process, whose addresses hold as they
/// are. Access from another GPU is arranged on the mapping thread: after `asked_for`, try again when a task of that has
/// ended.
GpuAccess reach_in_process(const KeyView& view, std::uint8_t device);

}  // namespace weft::detail::cuda

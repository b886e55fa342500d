// Where the memory behind a key is for one of this process's GPUs.
#pragma once

#include "device/ipc/import.hpp"
#include "engine/memory/key_table.hpp"

namespace weft::detail::cuda {

struct GpuAccess {
  enum class State : std::uint8_t { mapped, asked_for, unmappable, refused };

  State state = State::refused;
  Refusal refusal = Refusal::gone;
  std::string reason{};  ///< Why it is unmappable.
  KeyView view{};        ///< With the GPU's address, if it is mapped.
  Reachability how{};
  std::shared_ptr<Import> import{};           ///< Keeps it mapped. Null for GPU memory of this process.
  std::optional<GpuAllocation> in_process{};  ///< For that, where its allocation begins.

  [[nodiscard]] bool is_mapped() const noexcept { return state == State::mapped; }
  [[nodiscard]] bool takes_atomics() const noexcept { return is_mapped() && how.takes_atomics; }

  static GpuAccess mapped(const KeyView& key, const Reachability& reachability) {
    return {.state = State::mapped, .view = key, .how = reachability};
  }
  static GpuAccess asked_for() { return {.state = State::asked_for}; }
  static GpuAccess unmappable(std::string why) { return {.state = State::unmappable, .reason = std::move(why)}; }
  static GpuAccess refused(Refusal why) { return {.refusal = why}; }
};

/// `view` has passed its check. For GPU memory behind a key table of this very process, whose addresses hold as they
/// are. Access from another GPU is arranged on the mapping thread: after `asked_for`, try again when a task of that has
/// ended.
GpuAccess reach_in_process(KeyView view, std::uint8_t device);

}  // namespace weft::detail::cuda

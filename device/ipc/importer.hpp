// The peer's GPU memory as this process can reach it. Mappings are kept by the allocation's id, which the driver never
// gives out again, so one cannot be taken for that of a later allocation at the same address.
#pragma once

#include <functional>
#include <map>

#include "device/ipc/import.hpp"

namespace weft::detail::cuda {

/// Where the memory behind a key is, for one GPU.
struct Reach {
  enum class State : std::uint8_t { mapped, asked_for, unmappable, refused };

  State state = State::refused;
  Refusal refusal = Refusal::gone;
  std::string reason{};  ///< Why it is unmappable.
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  bool is_on_same_gpu = true;
  bool takes_atomics = true;
  std::shared_ptr<const Import> import{};     ///< Keeps it mapped. Null within one process.
  std::optional<GpuAllocation> in_process{};  ///< Within one process, where its allocation begins.
};

inline Reach unmappable(std::string reason) { return {.state = Reach::State::unmappable, .reason = std::move(reason)}; }

/// For a key table of this very process, whose addresses hold as they are.
Reach reach_in_process(const PublicTable& keys, const Handle& key, Access access, std::uint8_t device);

class Importer : Immovable {
 public:
  Importer(const PublicTable& their_keys, std::function<void(const Letter&)> send)
      : keys_(their_keys), send_(std::move(send)) {}

  /// After `asked_for`, try again when a letter has come. The key may die at any time: check it when using it.
  Reach reach(const Handle& key, Access access, std::uint8_t device);
  void on(const Letter& letter, const Fd& descriptor);

 private:
  struct Known {
    std::shared_ptr<Import> import;
    std::string failure;
    Clock::time_point retry_at;
    Handle refused_key;
    Refusal refusal = Refusal::none;
  };

  const PublicTable& keys_;
  std::function<void(const Letter&)> send_;
  std::map<std::pair<std::uint64_t, std::uint8_t>, Known> known_;  // By allocation, and this process's GPU.
};

}  // namespace weft::detail::cuda

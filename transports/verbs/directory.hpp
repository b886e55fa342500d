// How a key becomes a card's address and remote key. The owner tells: when asked, or ahead of a frame that names a
// window. Each side remembers one descriptor for each slot of the other's key table, which bounds its memory.
#pragma once

#include <unordered_map>

#include "transports/verbs/memory.hpp"
#include "transports/verbs/switchboard.hpp"

namespace weft::detail::verbs {

template <class Value>
using BySlot = std::unordered_map<std::uint32_t, Value, std::hash<std::uint32_t>, std::equal_to<>,
                                  PoolAllocator<std::pair<const std::uint32_t, Value>>>;

/// What this side knows of the peer's keys.
class Directory : Immovable {
 public:
  explicit Directory(PacketSender& sender) noexcept : sender_(sender) {}

  /// Null if the peer has to be asked.
  [[nodiscard]] const Descriptor* find(const Handle& handle) const noexcept {
    const auto found = known_.find(handle.slot);
    const bool is_good = found != known_.end() && found->second.told->handle == handle && !found->second.is_doubted;
    return is_good ? found->second.told.get() : nullptr;
  }
  void ask(const Handle& handle);
  /// Takes a tell in. Null if it is malformed.
  Ref<const Descriptor> hear(Bytes body);
  /// The peer's card has refused it. Most likely the key has been withdrawn, which the peer will say.
  void doubt(const Descriptor& descriptor);

 private:
  struct Known {
    Ref<const Descriptor> told;
    bool is_doubted = false;
    unsigned doubts = 0;
  };

  PacketSender& sender_;
  BySlot<Known> known_;
  PoolVector<Handle> asked_;
  std::uint64_t heard_ = 0;
  std::size_t doors_known_ = 0;
};

/// Tells the peer of this side's keys.
class Teller : Immovable {
 public:
  Teller(const Environment& environment, PacketSender& sender, const Switchboard& board, RdmaMetrics& metrics) noexcept
      : environment_(environment), sender_(sender), board_(board), metrics_(metrics) {}

  /// It leaves with whatever is sent next.
  void tell(const Handle& handle);
  /// False if that is more than it was told.
  bool on_heard(std::uint64_t count);
  /// Whether the peer has long stopped saying what it has heard, so that old openings pile up.
  [[nodiscard]] bool is_ignored() const noexcept { return replaced_.size() > 4 * std::size_t{PublicTable::capacity}; }
  /// Makes what the peer wrote through `handle` visible to kernels.
  Error flush_gpu(const Handle& handle);

 private:
  using Openings = PoolVector<Ref<Opening>>;
  void describe(const KeyTable::Pin& pin, Tell& head, Openings& openings, Error& failure);

  const Environment& environment_;
  PacketSender& sender_;
  const Switchboard& board_;
  RdmaMetrics& metrics_;
  std::uint64_t told_ = 0;
  PoolVector<Door> doors_;
  BySlot<Openings> remembered_;
  /// The peer remembers them until it has had so many tells.
  struct Replaced {
    std::uint64_t until;
    Ref<Opening> opening;
  };
  PoolVector<Replaced> replaced_;
};

}  // namespace weft::detail::verbs

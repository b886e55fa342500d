// How the target of a put learns that a chunk has landed, so that the put's signal takes no second trip.
//
// Nothing orders two writes, so each write of such a chunk carries a *mark* as remote CQ data. It has too few bits for
// a tally, and names a slot instead. A `MarkedChunk` travels beside the writes, and says what the slot stands for. The
// writer uses a slot again only when the chunk has landed, so whichever marks make its count up, it has.
#pragma once

#include <bit>
#include <optional>

#include "transports/fabric/wire.hpp"

namespace weft::detail::fabric {

/// The writer's side, for one epoch of a rail. A mark takes room at the target until its worker runs, so a chunk that
/// finds no credit goes without, and no write waits for that worker.
class MarksOut {
 public:
  std::optional<std::uint8_t> take_slot(std::uint64_t pieces) noexcept {
    if (used_ == UINT64_MAX || unheard() + pieces > credit) return std::nullopt;
    const auto slot = static_cast<std::uint8_t>(std::countr_one(used_));
    used_ |= std::uint64_t{1} << slot;
    return slot;
  }
  void free_slot(std::uint8_t slot) noexcept { used_ &= ~(std::uint64_t{1} << slot); }
  void on_posted() noexcept { ++posted_; }
  /// Messages overtake each other, so `count` may be an old one.
  void on_heard(std::uint16_t count) noexcept {
    if (static_cast<std::uint16_t>(count - heard_) <= unheard()) heard_ = count;
  }

  std::uint16_t credit = 0;

 private:
  [[nodiscard]] std::uint16_t unheard() const noexcept { return static_cast<std::uint16_t>(posted_ - heard_); }

  std::uint64_t used_ = 0;
  std::uint16_t posted_ = 0;
  std::uint16_t heard_ = 0;
};

/// The target's side. Its functions give a chunk when that has landed.
class MarksIn {
 public:
  std::optional<MarkedChunk> on(const Mark& mark) {
    heard = static_cast<std::uint16_t>(heard + mark.pieces);
    slot(mark.slot).missing -= mark.pieces;
    return take_if_whole(slot(mark.slot));
  }
  /// Its slot has been checked.
  std::optional<MarkedChunk> on(const MarkedChunk& chunk) {
    slot(chunk.slot).missing += chunk.pieces;
    slot(chunk.slot).chunk = chunk;
    return take_if_whole(slot(chunk.slot));
  }

  std::uint16_t heard = 0;

 private:
  struct Slot {
    MarkedChunk chunk;
    std::int64_t missing = 0;
  };

  Slot& slot(std::size_t index) {
    if (index >= slots_.size()) slots_.resize(index + 1);
    return slots_[index];
  }
  static std::optional<MarkedChunk> take_if_whole(Slot& counted) noexcept {
    if (counted.chunk.tally == 0 || counted.missing > 0) return std::nullopt;
    return std::exchange(counted.chunk, {});
  }

  PoolVector<Slot> slots_;
};

}  // namespace weft::detail::fabric

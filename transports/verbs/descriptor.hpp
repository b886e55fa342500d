// What a peer has told of one of its keys.
#pragma once

#include <algorithm>

#include "transports/verbs/wire.hpp"

namespace weft::detail::verbs {

class Descriptor final : public Counted, public Tell {
 public:
  explicit Descriptor(const Tell& head) noexcept : Tell(head) {}

  [[nodiscard]] bool covers(unsigned rail) const noexcept { return ((rails >> rail) & 1U) != 0; }
  /// Null if the card on that rail cannot reach that byte.
  [[nodiscard]] const Door* door(unsigned rail, std::uint64_t offset) const noexcept {
    const auto found = std::ranges::partition_point(
        ways_in, [&](const Door& each) { return each.rail != rail ? each.rail < rail : each.end <= offset; });
    return found != ways_in.end() && found->rail == rail && found->end > offset ? &*found : nullptr;
  }

  PoolVector<Door> ways_in;  ///< By rail, and then by offset.
  Error no_door;             ///< Why some are missing.
};

}  // namespace weft::detail::verbs

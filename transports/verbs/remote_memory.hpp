// The memory behind one of the peer's keys, as the peer has described it: its size, its rights and its rkeys.
#pragma once

#include <algorithm>

#include "engine/memory/key_table.hpp"
#include "transports/verbs/wire.hpp"

namespace weft::detail::verbs {

class RemoteMemory final : public Counted, public RkeyReply {
 public:
  explicit RemoteMemory(const RkeyReply& head) noexcept : RkeyReply(head) {}

  /// Why the key does not give `wanted` access to these bytes, or `Refusal::none`.
  [[nodiscard]] Refusal check(Access wanted, std::uint64_t offset, std::uint64_t length) const noexcept {
    if (refusal != Refusal::none) return refusal;
    return KeyView{.id = handle.id(), .size = size, .access = access}.check(wanted, offset, length);
  }
  /// Whether the reply speaks for that rail. The peer has to be asked again about one that came up later.
  [[nodiscard]] bool covers(unsigned rail) const noexcept { return ((rails >> rail) & 1U) != 0; }
  /// Null if the card on that rail cannot reach that byte.
  [[nodiscard]] const RkeyRange* range(unsigned rail, std::uint64_t offset) const noexcept {
    const auto found = std::ranges::partition_point(
        rkey_ranges, [&](const RkeyRange& each) { return each.rail != rail ? each.rail < rail : each.end <= offset; });
    return found != rkey_ranges.end() && found->rail == rail && found->end > offset ? &*found : nullptr;
  }

  PoolVector<RkeyRange> rkey_ranges;  ///< By rail, and then by offset.
  Error why_unreachable;              ///< Why some rails have no range.
};

}  // namespace weft::detail::verbs

// The defaults of a channel that has no short calls. If GCC saw them at a call, it would test for them before each.
#include "transports/api/lane.hpp"

namespace weft::detail {

bool FrameChannel::try_send_short(ShortHead /*head*/, const std::byte* /*first*/, const std::byte* /*second*/,
                                  ShortSizes /*sizes*/) noexcept {
  return false;
}

FrameChannel::ShortReceived FrameChannel::try_receive_short(ShortHead /*wanted*/, std::uint64_t /*mask*/,
                                                            std::span<std::byte> /*body*/) noexcept {
  return {};
}

}  // namespace weft::detail

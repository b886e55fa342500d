// Makes one lane of two: a fast primary, such as verbs, and the connection's own backup, which is tcp.
//
// The backup carries the primary's set-up, and reports the peer's death at once. While the primary has no rail, the
// backup also carries the frames and the chunks. If the network under the backup goes silent, the primary goes on
// alone. The peer is lost when neither is left.
#pragma once

#include <functional>

#include "transports/api/transport.hpp"
#include "transports/failover/primary_lane.hpp"

namespace weft::detail::failover {

struct LaneSetup {
  std::unique_ptr<Lane> backup;  ///< Not yet started. It must carry frames of `max_packet` bytes.
  /// Makes the primary lane, which must not use the channel before it is started.
  std::function<std::unique_ptr<PrimaryLane>(ControlChannel& control)> make_primary;
  std::shared_ptr<PacketPool> packets;
  bool is_connecting_side = false;
  /// Why the backup may not carry data, as the first words of a message. It is empty if the backup may.
  Error fallback_ban;
};

/// The lane is ready once the primary has a rail, or once both sides know that the backup stands in.
std::unique_ptr<StartingLane> make_lane(const Environment& environment, LaneSetup setup);

}  // namespace weft::detail::failover

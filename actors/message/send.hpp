// Sending a tagged or an active message. Any thread may call.
#pragma once

#include "actors/message/send_queue.hpp"

namespace weft::detail {

Future<void> send_tagged(PeerServices& peer, SendQueue& queue, std::uint64_t tag, const ConstBuffer& payload);
/// Completes only once a receive has matched the message.
Future<void> send_synchronous(PeerServices& peer, SendQueue& queue, std::uint64_t tag, const ConstBuffer& payload);
Future<void> send_active(PeerServices& peer, SendQueue& queue, std::uint16_t id, const ConstBuffer& header,
                         const ConstBuffer& payload);

}  // namespace weft::detail

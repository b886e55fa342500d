// Sending a tagged or an active message.
#pragma once

#include <weft/buffer.hpp>

#include "actors/wire/frames.hpp"

namespace weft::detail {

class Peer;

Future<void> send_tagged(Peer& peer, std::uint64_t tag, const ConstBuffer& payload, bool is_synchronous);
Future<void> send_active(Peer& peer, std::uint16_t id, const ConstBuffer& header, const ConstBuffer& payload);

}  // namespace weft::detail

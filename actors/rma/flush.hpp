// The operations that wait for others: flush, close, and the end of a connection.
#pragma once

#include <weft/future.hpp>

namespace weft::detail {

class Peer;

Future<void> flush(Peer& peer);
Future<void> close(Peer& peer);
Future<void> closed(Peer& peer);

}  // namespace weft::detail

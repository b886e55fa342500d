// Gives a worker a connection over lanes that a test has made, with no socket and no handshake.
// It reaches into the library, so whoever includes it links `weft_internals`.
#pragma once

#include <weft/weft.hpp>

#include "actors/worker/worker_core.hpp"

namespace weft::test {

inline detail::WorkerCore& core_of(const Worker& worker) { return *detail::Internals::core(worker); }

/// What a handshake with a worker of `peer` would have settled. Add the lanes, the one for frames first; each finds
/// its loop in `core_of(worker)`.
inline detail::Connection made_up_connection(std::string name, const Context& peer) {
  const detail::ContextCore& theirs = *detail::Internals::core(peer);
  detail::Connection connection;
  connection.name = std::move(name);
  connection.context = theirs.domain->id;
  connection.message_credit = theirs.config.max_unexpected;
  connection.byte_credit = theirs.config.eager_credit;
  connection.no_gpu_lane = "the connection is made up";
  return connection;
}

/// Starts the lanes, and gives what `connect` would have.
inline Endpoint attach(const Worker& worker, detail::Connection connection) {
  Endpoint endpoint;
  core_of(worker).call([&] { endpoint = core_of(worker).add_peer(std::move(connection)); });
  return endpoint;
}

}  // namespace weft::test

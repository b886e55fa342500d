// Telling the application that a peer has gone down.
#include "actors/worker/peer_down.hpp"

#include "actors/worker/peer.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail {

void PeerDownHandler::set(Handler handler) {
  auto shared = handler ? std::make_shared<const Handler>(std::move(handler)) : nullptr;
  // The old handler may be running, and what it captured may do anything when destroyed, so it goes later.
  when_safe([old = std::exchange(handler_, std::move(shared))] {});
}

void PeerDownHandler::tell(Peer& peer, const Error& cause) const {
  if (!handler_) return;
  try {
    (*handler_)(peer.handle(), make_error(code_of(cause), "connection to ", peer.name, ": ", cause.message()));
  } catch (...) {
    log(peer.config, LogLevel::error,
        "the handler for peers that go down threw: ", Error::from_current_exception().message());
  }
}

}  // namespace weft::detail

// Two endpoints of the provider shm in one process share their mappings, and the first to go would unmap its own under
// the other. So each keeps the other's port. A closed one is never polled, and so does no harm.
#pragma once

#include "transports/fabric/port.hpp"

namespace weft::detail::fabric {

class Neighbours : Immovable {
 public:
  static std::shared_ptr<Neighbours> of(const std::shared_ptr<Port>& port) {
    auto made = std::make_shared<Neighbours>();
    made->ports_.push_back(port);
    auto& known = all();
    const std::scoped_lock lock{mutex};
    std::erase_if(known, [](const auto& each) { return each.second.expired(); });
    known[port->address()] = made;
    return made;
  }

  /// Throws if the peer's port was this process's, and is gone. The provider would still find its mapping.
  void meet(const RawAddress& mine, const RawAddress& peer) {
    // An address reads "fi_shm://PID:UID:NUMBER".
    const auto process_of = [](std::string_view address) { return address.substr(0, address.rfind(':')); };
    if (process_of(mine.bytes.data()) != process_of(peer.bytes.data())) return;
    std::shared_ptr<Neighbours> other;  // It may end here, outside the lock.
    auto& known = all();
    const std::scoped_lock lock{mutex};
    other = known[peer].lock();
    if (!other || other.get() == this) Error{Errc::unreachable, "the peer's endpoint has closed"}.raise();
    other->ports_.push_back(ports_.front());
    ports_.push_back(other->ports_.front());
    Port::introduce(*ports_.front(), *ports_.back());
  }

 private:
  using Known = std::map<RawAddress, std::weak_ptr<Neighbours>>;
  static Known& all() {
    return made_once([] { return Known{}; });
  }

  static inline constinit ProcessMutex mutex;
  std::vector<std::shared_ptr<Port>> ports_;  // Its own is the first.
};

}  // namespace weft::detail::fabric

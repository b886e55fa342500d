// Short texts between two processes of the command, on a tag that no measured message uses.
#pragma once

#include <weft/weft.hpp>

#include <string>
#include <string_view>

namespace weft::apps {

constexpr Tag text_tag{0};
constexpr Tag data_tag{1};

inline void tell(const Endpoint& peer, std::string_view text = {}) { peer.send(text_tag, text).get(); }

inline std::string text_in(const OwnedMessage& message) {
  return {reinterpret_cast<const char*>(message.bytes.data()), message.bytes.size()};
}

/// Waits for what the peer tells next. Naming the source makes the wait fail if the peer goes.
inline std::string hear(const Worker& worker, const Endpoint& peer) {
  return text_in(worker.receive(Match{text_tag}.from(peer)).get());
}

}  // namespace weft::apps

// Putting a handshake message together, for sending or as its bytes arrive.
#include "transports/net/message.hpp"

namespace weft::detail {

WireMessage::WireMessage(std::uint16_t type, Bytes body) : bytes_(sizeof(Head) + body.size()) {
  const Head first{mark, type, static_cast<std::uint16_t>(body.size())};
  put_bytes(put_bytes(bytes_.data(), bytes_of(first)), body);
}

WireMessage::Head WireMessage::head() const noexcept {
  Bytes rest = bytes();
  Head first{};
  return take_front(rest, first) ? first : Head{};
}

std::size_t WireMessage::missing() const noexcept { return sizeof(Head) + head().size - bytes_.size(); }

void WireMessage::append(Bytes more) {
  more = more.first(std::min(more.size(), missing()));
  if (more.empty()) return;
  bytes_.insert(bytes_.end(), more.begin(), more.end());
  if (std::memcmp(bytes_.data(), mark.data(), std::min(bytes_.size(), mark.size())) != 0) {
    make_error(Errc::protocol_error, "whatever is at the other end does not speak Weft's protocol").raise();
  }
}

}  // namespace weft::detail

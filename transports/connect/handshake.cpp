// Filling in and checking the messages that both sides of a handshake use.
#include "transports/connect/handshake.hpp"

#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail {
namespace {

/// Empty if it cannot be read. That may be for want of a descriptor, so only an answer is kept.
std::string boot_id() {
  static constinit ProcessMutex mutex;
  WireText<40>& id = made_once([] { return WireText<40>{}; });
  const std::scoped_lock lock{mutex};
  if (id.text().empty()) id = std::string_view{first_line("/proc/sys/kernel/random/boot_id")};
  return id.text();
}

}  // namespace

Introduction Introduction::of(const Environment& environment) {
  const Config& config = environment.config;
  Introduction mine{.trusts_network = static_cast<std::uint32_t>(config.trusts_network),
                    .has_gpu_driver = static_cast<std::uint32_t>(environment.gpu_support != nullptr),
                    .context = environment.domain.id,
                    .host = std::string_view{boot_id()},
                    .eager_credit = config.eager_credit,
                    .max_unexpected = config.max_unexpected};
  std::size_t count = 0;
  for (const auto& [transport, state] : environment.transports) {
    if (!config.transports.has(transport->traits.name)) continue;
    mine.transports[count++] = {transport->traits.name,
                                static_cast<std::uint8_t>(transport->why_unavailable().empty())};
  }
  return mine;
}

const Introduction::AllowedTransport* Introduction::find(std::string_view name) const {
  const auto* found =
      std::ranges::find_if(transports, [&](const AllowedTransport& each) { return each.name.text() == name; });
  return found != transports.end() ? found : nullptr;
}

WireMessage TransportStep::with(const HandshakeSection& section) const {
  std::vector<std::byte> body(sizeof *this + section.bytes().size());
  put_bytes(put_bytes(body.data(), bytes_of(*this)), section.bytes());
  return {type, body};
}

void check_not_rejected(const WireMessage& message) {
  if (!message.holds<Rejection>()) return;
  const auto rejection = message.take<Rejection>();
  Errc code = Errc::connection_refused;
  for (const Errc known : {Errc::unreachable, Errc::fallback_forbidden, Errc::protocol_error}) {
    if (rejection.code == static_cast<std::uint64_t>(known)) code = known;
  }
  make_error(code, "the peer refused: ", rejection.reason.text()).raise();
}

void reject(HandshakeSocket& socket, const Error& cause) noexcept {
  if (socket.socket() < 0 || socket.message().holds<Rejection>()) return;
  const Rejection rejection{static_cast<std::uint64_t>(code_of(cause)), std::string_view{cause.message()}};
  static_cast<void>(attempt([&] { socket.send(rejection); }));
}

}  // namespace weft::detail

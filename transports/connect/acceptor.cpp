// Accepting sockets, within the descriptors that the host can spare.
#include "transports/connect/acceptor.hpp"

#include <sys/resource.h>

#include <cerrno>

#include "engine/observe/log.hpp"
#include "engine/support/own_sockets.hpp"

namespace weft::detail {
namespace {

/// How long an unidentified client keeps its place when others wait. Its time in the kernel's queue counts, so that
/// however many are queued before a real client, they hold it up for no longer than this.
constexpr std::chrono::nanoseconds unidentified_grace = std::chrono::seconds{1};
constexpr std::chrono::milliseconds accepting_pause{20};

std::size_t most_unidentified() noexcept {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::clamp<std::size_t>(files.rlim_cur / 4, 1, 1024);
}

}  // namespace

Acceptor::Acceptor(const Environment& environment, const Authenticator& authenticator,
                   ConnectionCounts& connection_counts, Fd socket, std::function<void(Connection)> on_connection)
    : socket_(std::move(socket)),
      listener_{environment, authenticator, connection_counts, Address::local_of(socket_.get()),
                std::move(on_connection)},
      watch_(environment.loop, socket_.get(), Callback::to<&Acceptor::accept_all>(this)) {
  watch_.await_readable();
}

Acceptor::~Acceptor() { handshakes_.clear_and_dispose(std::default_delete<ServerHandshake>{}); }

void Acceptor::accept_all() {
  // The connection stays queued, so waiting for readiness again would spin.
  const auto try_later = [&] { listener_.environment.loop.set(back_off_, accepting_pause); };
  const std::size_t most = most_unidentified();
  for (unsigned budget = 64; budget != 0; --budget) {
    if (listener_.unidentified >= most && !drop_silent_clients()) return try_later();
    Fd socket = accept_own_socket(socket_.get());
    const int number = socket ? 0 : errno;
    if (number == EAGAIN) break;
    if (number == EMFILE || number == ENFILE || number == ENOBUFS || number == ENOMEM) {
      if (drop_silent_clients()) continue;
      log(listener_.environment.config, LogLevel::info, "cannot accept on ", listener_.bound.text(),
          " for now: ", system_message(number));
      return try_later();
    }
    // Any other error belongs to the one connection.
    if (socket)
      static_cast<void>(attempt([&] { handshakes_.push_back(*new ServerHandshake{listener_, std::move(socket)}); }));
  }
  watch_.await_readable();
}

bool Acceptor::drop_silent_clients() {
  const std::size_t before = listener_.unidentified;
  const Clock::time_point time =
      Clock::now() - std::min(unidentified_grace, listener_.environment.config.connect_timeout / 4);
  for (auto handshake = handshakes_.begin(); handshake != handshakes_.end();) (handshake++)->drop_if_silent_since(time);
  return listener_.unidentified < before;
}

}  // namespace weft::detail

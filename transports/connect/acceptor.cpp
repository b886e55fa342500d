// Accepting sockets, within the descriptors that the host can spare.
#include "transports/connect/acceptor.hpp"

#include <poll.h>
#include <sys/resource.h>

#include <cerrno>
#include <climits>

#include "engine/observe/log.hpp"
#include "engine/support/own_sockets.hpp"

namespace weft::detail {
namespace {

/// How long an unidentified client keeps its place when others wait. Its time in the kernel's queue counts, so that
/// however many are queued before a real client, they hold it up for no longer than this.
constexpr std::chrono::nanoseconds unidentified_grace = std::chrono::seconds{1};
constexpr std::chrono::milliseconds accepting_pause{20};

/// The most that the handshake with a peer on this host has open at once, with shm and cuda_ipc.
constexpr std::size_t descriptors_per_handshake = 12;

std::size_t descriptor_limit() noexcept {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::min<rlim_t>(files.rlim_cur, INT_MAX);
}

/// Numbers are given out from the lowest on, so the search starts at the highest.
bool has_free_descriptors(std::size_t wanted) noexcept {
  std::array<pollfd, 128> batch{};
  std::size_t found = 0;
  for (std::size_t number = descriptor_limit(); number != 0 && found < wanted;) {
    const std::span asked{batch.data(), std::min(number, batch.size())};
    for (pollfd& each : asked) each = {static_cast<int>(--number), 0, 0};
    if (::poll(asked.data(), asked.size(), 0) < 0) return true;  // `accept` then finds out.
    for (const pollfd& each : asked) found += each.revents == POLLNVAL ? 1 : 0;
  }
  return found >= wanted;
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
  const std::size_t most = std::clamp<std::size_t>(descriptor_limit() / 4, 1, 1024);
  for (unsigned budget = 64; budget != 0; --budget) {
    if (listener_.unidentified >= most && !drop_silent_clients()) return try_later();
    const bool has_room = has_room_for_handshake();
    if (pollfd queue{socket_.get(), POLLIN, 0}; !has_room && ::poll(&queue, 1, 0) == 0) break;
    Fd socket = has_room ? accept_own_socket(socket_.get()) : Fd{};
    const int number = socket ? 0 : has_room ? errno : EMFILE;
    if (number == EAGAIN) break;
    if (number == EMFILE || number == ENFILE || number == ENOBUFS || number == ENOMEM) {
      if (drop_silent_clients()) continue;
      report_shortage(number);
      return try_later();
    }
    // Any other error belongs to the one connection.
    if (socket)
      static_cast<void>(attempt([&] { handshakes_.push_back(*new ServerHandshake{listener_, std::move(socket)}); }));
  }
  watch_.await_readable();
}

/// A client that was accepted and then found no descriptors would be refused, or get a slower lane for good.
bool Acceptor::has_room_for_handshake() const {
  const auto is_local = [&](const WorkerTransport& each) {
    const Transport::Traits& traits = each.transport->traits;
    return traits.is_host_local && traits.role != Transport::Role::gpu_only &&
           listener_.environment.config.transports.has(traits.name);
  };
  if (std::ranges::none_of(listener_.environment.transports, is_local)) return true;
  std::size_t handshakes = 1;
  for (const auto now = Clock::now(); const ServerHandshake& each : handshakes_)
    handshakes += each.needs_descriptors(now) ? 1 : 0;
  return has_free_descriptors(handshakes * descriptors_per_handshake);
}

void Acceptor::report_shortage(int number) {
  // While other handshakes hold the descriptors back, the wait is short.
  if (Clock::now() < next_report_ || (number == EMFILE && has_free_descriptors(2 * descriptors_per_handshake))) return;
  next_report_ = time_after(std::chrono::seconds{10});
  log(listener_.environment.config, LogLevel::warning, "clients of ", listener_.bound.text(),
      " wait in the queue, since this process cannot accept them now: ", system_message(number), remedy_for(number));
}

bool Acceptor::drop_silent_clients() {
  const std::size_t before = listener_.unidentified;
  const Clock::time_point time =
      Clock::now() - std::min(unidentified_grace, listener_.environment.config.connect_timeout / 4);
  for (auto handshake = handshakes_.begin(); handshake != handshakes_.end();) (handshake++)->drop_if_silent_since(time);
  return listener_.unidentified < before;
}

}  // namespace weft::detail

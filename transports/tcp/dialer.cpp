// Dialling a tcp lane's further sockets.
#include "transports/tcp/dialer.hpp"

#include "engine/observe/log.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail::tcp {
namespace {
constexpr std::chrono::nanoseconds dial_limit = std::chrono::seconds{2};
}  // namespace

Dialer::Dialer(const Environment& environment, const ContextId& token, const SharedKey& key, RailPlan plan)
    : environment_(environment), knock_{token}, key_(key), plan_(std::move(plan)), has_answered_(plan_.used) {
  has_answered_[0] = true;
  targets_.emplace_back(*this, Join{{0, 0}, PathRole::on(plan_.rails[0], 0, 0)}).has_joined = true;
  for (std::size_t rail = 0; rail < plan_.used; ++rail) {
    for (unsigned rank = 0; rank < plan_.rails[rail].hints.read_paths; ++rank) {
      const SocketId id{static_cast<std::uint32_t>(targets_.size()), 0};
      targets_.emplace_back(*this, Join{id, PathRole::on(plan_.rails[rail], rail, rank)});
    }
  }
}

Dialer::FirstRail Dialer::dial_first_rail() {
  first_dials_left_ = plan_.rails[0].hints.read_paths;
  for (unsigned index = 1; index <= first_dials_left_; ++index) targets_[index].dial();
  return {*this};
}

void Dialer::start(std::function<void(JoinedSocket)> on_joined) {
  on_joined_ = std::move(on_joined);
  for (Target& target : targets_) {
    if (!target.has_joined) target.dial();
  }
}

void Dialer::redial(std::uint32_t index) { targets_.at(index).on_end(make_error(Errc::peer_lost, "it was lost")); }

/// A rail that has never answered changes places with a spare, if there is one.
void Dialer::try_spare(std::size_t rail, std::chrono::nanoseconds pause) {
  if (has_answered_[rail] || plan_.rails.size() == plan_.used) return;
  const auto spares = plan_.rails.begin() + static_cast<std::ptrdiff_t>(plan_.used);
  std::swap(plan_.rails[rail], *spares);
  std::rotate(spares, spares + 1, plan_.rails.end());
  // Its other sockets start over too, so that they all end up on one rail.
  for (Target& target : targets_) {
    if (target.join.role.rail != rail) continue;
    target.task.reset();
    environment_.loop.set(target.timer, pause);
  }
}

void Dialer::Target::dial() {
  timer.cancel();
  task.reset();
  ++join.socket.epoch;
  const Environment& environment = dialer.environment_;
  const std::chrono::nanoseconds whole = environment.config.connect_timeout;
  task.emplace(environment.loop, run(), dialer.on_joined_ ? std::min(dial_limit, whole) : whole / 4,
               [this](const Error& failure) { on_end(failure); });
}

Coroutine Dialer::Target::run() {
  const Rail rail = dialer.plan_.rails[join.role.rail];
  HandshakeSocket handshake{dialer.environment_.loop,
                            start_connect(rail.address, join.role.rail == 0 ? "" : rail.interface)};
  co_await handshake.connected();
  handshake.send(dialer.knock_);
  co_await handshake.secure(std::make_unique<TlsSession>(Party::connecting, dialer.key_));
  handshake.send(join);
  co_await handshake.next();
  static_cast<void>(handshake.message().take<Joined>());
  socket = handshake.release();
}

void Dialer::Target::on_end(const Error& failure) {
  task.reset();
  has_joined = !failure;
  if (has_joined) backoff.on_connected(Clock::now());
  if (!dialer.on_joined_) {
    if (has_joined) dialer.first_paths_.push_back({join, std::move(socket)});
    if (--dialer.first_dials_left_ == 0) dialer.handshake_.resume();
    return;
  }
  if (has_joined) {
    dialer.has_answered_[join.role.rail] = true;
    return dialer.on_joined_({join, std::move(socket)});
  }
  const Environment& environment = dialer.environment_;
  log(environment.config, LogLevel::debug, "socket ", join.socket.index, " to ",
      dialer.plan_.rails[join.role.rail].address.text(), " will be dialled again: ", failure.message());
  if (Rail& rail = dialer.plan_.rails[join.role.rail];
      !dialer.has_answered_[join.role.rail] && !std::exchange(rail.was_logged, true)) {
    log_trouble(environment.config, "the rail ", rail.interface, " to ", rail.address.text(),
                " stays unused until it answers. Check the routes and firewalls, both ways: ", failure.message());
  }
  const std::chrono::nanoseconds pause = backoff.on_failure(Clock::now());
  environment.loop.set(timer, pause);
  dialer.try_spare(join.role.rail, pause);
}

}  // namespace weft::detail::tcp

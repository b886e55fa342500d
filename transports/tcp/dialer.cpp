// Dialling a tcp lane's further sockets.
#include "transports/tcp/dialer.hpp"

#include "engine/observe/log.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail::tcp {
namespace {
constexpr std::chrono::nanoseconds dial_limit = std::chrono::seconds{2};
}  // namespace

Dialer::Dialer(const Environment& environment, const ContextId& token, const std::optional<Digest>& key, RailPlan plan,
               std::function<void(JoinedSocket)> on_joined)
    : environment_(environment),
      token_(token),
      key_(key),
      plan_(std::move(plan)),
      on_joined_(std::move(on_joined)),
      has_answered_(plan_.used) {
  has_answered_[0] = true;
  targets_.push_back(std::make_unique<Target>(*this, Join{token_, {0, 0}, PathRole::on(plan_.rails[0], 0, 0)}));
  for (std::size_t rail = 0; rail < plan_.used; ++rail) add_targets(rail);
}

std::vector<Join> Dialer::first_joins(const RailPlan& plan, const ContextId& token) {
  std::vector<Join> joins;
  joins.reserve(plan.rails[0].hints.read_paths);
  for (unsigned rank = 0; rank < plan.rails[0].hints.read_paths; ++rank) {
    joins.push_back({token, {1 + rank, 0}, PathRole::on(plan.rails[0], 0, rank)});
  }
  return joins;
}

void Dialer::add_targets(std::size_t rail) {
  for (unsigned rank = 0; rank < plan_.rails[rail].hints.read_paths; ++rank) {
    const SocketId id{static_cast<std::uint32_t>(targets_.size()), 0};
    targets_.push_back(std::make_unique<Target>(*this, Join{token_, id, PathRole::on(plan_.rails[rail], rail, rank)}));
  }
}

void Dialer::start(const std::function<bool(std::uint32_t)>& is_up) {
  for (const auto& target : targets_) {
    if (!is_up(target->join.socket.index)) target->dial();
  }
}

void Dialer::redial(std::uint32_t index) { targets_.at(index)->on_end(make_error(Errc::peer_lost, "it was lost")); }

/// A rail that has never answered changes places with a spare, if there is one.
void Dialer::try_spare(std::size_t rail, std::chrono::nanoseconds pause) {
  if (has_answered_[rail] || plan_.rails.size() == plan_.used) return;
  const auto spares = plan_.rails.begin() + static_cast<std::ptrdiff_t>(plan_.used);
  std::swap(plan_.rails[rail], *spares);
  std::rotate(spares, spares + 1, plan_.rails.end());
  // Its other sockets start over too, so that they all end up on one rail.
  for (const auto& target : targets_) {
    if (target->join.role.rail != rail) continue;
    target->task.reset();
    environment_.loop.set(target->timer, pause);
  }
}

void Dialer::Target::dial() {
  timer.cancel();
  task.reset();
  ++join.socket.epoch;
  const Environment& environment = dialer.environment_;
  task.emplace(environment.loop, run(), std::min(dial_limit, environment.config.connect_timeout),
               [this](const Error& failure) { on_end(failure); });
}

Coroutine Dialer::Target::run() {
  const Rail rail = dialer.plan_.rails[join.role.rail];
  HandshakeSocket handshake{dialer.environment_.loop,
                            start_connect(rail.address, join.role.rail == 0 ? "" : rail.interface)};
  co_await handshake.connected();
  JoinRequest request{join, dialer.key_};
  request.start(handshake);
  do {
    co_await handshake.next();
  } while (!request.on_message(handshake));
  socket = handshake.release();
}

void Dialer::Target::on_end(const Error& failure) {
  task.reset();
  if (!failure) {
    backoff.on_connected(Clock::now());
    dialer.has_answered_[join.role.rail] = true;
    return dialer.on_joined_({join, std::move(socket)});
  }
  const Environment& environment = dialer.environment_;
  log(environment.config, LogLevel::debug, "socket ", join.socket.index, " to ",
      dialer.plan_.rails[join.role.rail].address.text(), " will be dialled again: ", failure.message());
  const std::chrono::nanoseconds pause = backoff.on_failure(Clock::now());
  environment.loop.set(timer, pause);
  dialer.try_spare(join.role.rail, pause);
}

}  // namespace weft::detail::tcp

// Opening, probing and retiring queue pairs.
#include "transports/verbs/connection_manager.hpp"

#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"
#include "transports/verbs/rail_dialer.hpp"

namespace weft::detail::verbs {
namespace {

/// Queue pairs that are being closed. Each rail and path that fails at once makes one.
constexpr std::size_t most_retired = 4096;
/// RoCE v2 folds a label into 14 bits of UDP source port. Labels up to here all give different ports, and 0 is none.
constexpr std::uint32_t distinct_labels = 0x3fff;

}  // namespace

ConnectionManager::ConnectionManager(const Environment& environment, LaneSetup& setup, ControlChannel& control,
                                     QpClient& client)
    : environment_(environment),
      resources_(resources_of(environment)),
      ports_(std::move(setup.ports)),
      plan_(std::move(setup.plan)),
      control_(control),
      client_(client),
      rails_(plan_ ? plan_->rails.size() : ports_.size()) {
  resources_.add(*this);
  if (plan_) offer_ = std::make_unique<PortOffer>(setup.offer);
}

ConnectionManager::~ConnectionManager() {
  const auto let_drain = [](std::unique_ptr<QueuePair>& pair) {
    if (pair && pair->id().index == 0) pair->queue().destroy_when_drained(pair);
  };
  for (Retired& each : retired_) let_drain(each.qp);
  for (Rail& rail : rails_) {
    if (!rail.slots.empty()) let_drain(rail.slots.front().qp);
  }
}

void ConnectionManager::start() {
  for (std::size_t rail = 0; plan_ && rail < plan_->used; ++rail) start_dialling(rail);
}

void ConnectionManager::probe_rails() {
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    if (PacketQp* first = rails_[rail].is_up() ? qp<PacketQp>(rail, 0) : nullptr) first->probe();
  }
}

void ConnectionManager::set_up(std::size_t rail, std::size_t port, const PortAddress& remote, const RailHints& hints) {
  Rail& it = rails_[rail];
  it.port = &ports_[port];
  it.card = resources_.cards->of(*it.port);
  it.port_events = it.card->port_events();
  it.path.remote = remote;
  it.hints = hints;
  it.slots.resize(1 + hints.read_paths);
  has_changed_ = true;
  review_soon();
}

void ConnectionManager::start_dialling(std::size_t rail) {
  const RailChoice& choice = plan_->rails[rail];
  set_up(rail, choice.local, offer_->ports[choice.remote], choice.hints);
  dialers_.push_back(std::make_unique<RailDialer>(*this, rail));
  dialers_.back()->dial();
}

// Reports.

bool ConnectionManager::has_tried_all() const noexcept {
  return std::ranges::none_of(rails_, [](const Rail& rail) { return rail.failure.empty(); });
}

std::string ConnectionManager::failures() const {
  std::string text;
  for (const Rail& rail : rails_) {
    if (rail.port == nullptr) continue;
    text += concat(text.empty() ? "" : "; ", "rail ", rail.port->name(), ": ",
                   rail.failure.empty() ? "no answer yet" : rail.failure);
  }
  return text;
}

std::vector<std::string> ConnectionManager::remarks() const {
  std::vector<std::string> lines = plan_ ? plan_->remarks : std::vector<std::string>{};
  for (const Rail& rail : rails_) {
    if (rail.port == nullptr) continue;
    const std::string state = rail.is_up() ? rail.hints.reason : rail.failure.empty() ? "being dialled" : rail.failure;
    lines.push_back(concat("rail ", rail.port->name(), " to ", rail.path.remote.name.text(), ": ", state));
  }
  return lines;
}

// Opening.

QueuePair& ConnectionManager::make_qp(const QpId& id, std::uint32_t flow_label) {
  Rail& rail = rails_[id.rail];
  const QueuePair::Setup setup{
      resources_, rail.card, rail.path, id, flow_label, client_, Callback::to<&ConnectionManager::review_soon>(this)};
  std::unique_ptr<QueuePair> qp;
  if (id.index == 0) qp = std::make_unique<PacketQp>(setup);
  if (id.index != 0) qp = std::make_unique<BulkQp>(setup);
  rail.slots[id.index] = {std::move(qp), id.epoch};
  return *rail.slots[id.index].qp;
}

void ConnectionManager::dial_qps(std::size_t rail) {
  const Rail& it = rails_[rail];
  const Result<void> dialled = attempt([&] {
    for (std::uint16_t index = 0; index < it.slots.size(); ++index) {  // NOLINT(bugprone-too-small-loop-variable)
      if (it.slots[index].qp) continue;
      const QpId id{static_cast<std::uint16_t>(rail), index, it.slots[index].epoch + 1};
      const QueuePair& qp = make_qp(id, 1 + (dialers_[rail]->first_label + index) % distinct_labels);
      control_.send(Open{.qp = id,
                         .pair = qp.address(),
                         .port = it.port->address,
                         .min_chunk = it.hints.min_chunk,
                         .offered_port = static_cast<std::uint16_t>(plan_->rails[rail].remote),
                         .put_paths = static_cast<std::uint16_t>(it.hints.paths),
                         .read_paths = static_cast<std::uint16_t>(it.hints.read_paths)});
    }
  });
  if (!dialled) fail_rail(rail, dialled.message());
}

ConnectionManager::Slot* ConnectionManager::find(const QpId& id) noexcept {
  if (id.rail >= rails_.size() || id.index >= rails_[id.rail].slots.size()) return nullptr;
  Slot& slot = rails_[id.rail].slots[id.index];
  return slot.qp && slot.epoch == id.epoch ? &slot : nullptr;
}

bool ConnectionManager::on(ControlType type, Bytes body) {
  review_soon();
  if (retired_.size() > most_retired) return false;
  if (Open record; type == Open::type) return !plan_ && take_front(body, record) && on(record);
  if (Opened record; type == Opened::type && plan_ && take_front(body, record)) {
    on(record);
  } else if (Established established; type == Established::type && !plan_ && take_front(body, established)) {
    if (Slot* slot = find(established.qp)) slot->state = Slot::State::established;
    has_changed_ = true;
  } else if (Closed closed; type == Closed::type && take_front(body, closed)) {
    on(closed, body);
  } else {
    return false;
  }
  return true;
}

bool ConnectionManager::on(const Open& record) {
  const QpId& id = record.qp;
  if (!record.is_well_formed(ports_.size())) return false;
  Rail& rail = rails_[id.rail];
  if (rail.port == nullptr) {
    set_up(id.rail, record.offered_port, record.port,
           {record.put_paths, record.read_paths, record.min_chunk, "as the connecting side chose"});
  }
  if (id.index >= rail.slots.size() || rail.slots[id.index].qp) return false;
  const Clock::time_point start = Clock::now();
  const Result<void> opened = attempt([&] {
    if (start < rail.refuses_until) Error{Errc::unreachable, rail.failure}.raise();
    rail.path = PathRecord::from(rail.card->context(), *rail.port, rail.path.remote, environment_.config);
    QueuePair& pair = make_qp(id, record.pair.flow_label & distinct_labels);
    pair.connect(record.pair);
    control_.send(Opened{id, pair.address()});
  });
  if (opened) return true;
  // Looking for an address that nobody has blocks this worker for a second, which a peer must not be able to repeat.
  if (start >= rail.refuses_until) rail.refuses_until = start + 10 * (Clock::now() - start);
  if (!rail.slots[id.index].qp) control_.send(Closed{id, 1}, opened.message());
  fail_rail(id.rail, opened.message());
  return true;
}

void ConnectionManager::on(const Opened& record) {
  Slot* slot = find(record.qp);
  if (slot == nullptr || slot->state != Slot::State::opening) return;
  slot->state = Slot::State::probing;
  QueuePair& pair = *slot->qp;
  const Result<void> connected = attempt([&] { pair.connect(record.pair); });
  connected ? pair.probe() : pair.fail({connected.message()});
}

// Retiring.

void ConnectionManager::on(const Closed& record, Bytes reason) {
  const QpId& id = record.qp;
  if (find(id) != nullptr) {
    const Fault fault{"at the peer, " + reason_in(reason), record.is_rail_fault != 0};
    fault.is_rail_fault ? fail_rail(id.rail, fault.reason) : retire(id.rail, id.index, fault);
  }
  for (Retired& each : retired_) each.is_closed_at_peer |= each.qp->id() == id;
}

void ConnectionManager::retire(std::size_t rail, std::size_t index, const Fault& fault) {
  Slot& slot = rails_[rail].slots[index];
  if (!slot.qp) return;
  const QpId id = slot.qp->id();
  if (index != 0 && qp<BulkQp>(rail, index) != nullptr && is_open())
    losses_.push_back(concat("a queue pair on ", rails_[rail].port->name(), ": ", fault.reason));
  const bool was_link = link_ == slot.qp.get();
  slot.qp->stop();
  retired_.push_back({std::move(slot.qp), false});
  slot = {nullptr, id.epoch};
  if (was_link) choose_link();
  if (is_open()) control_.send(Closed{id, fault.is_rail_fault ? 1U : 0U}, fault.reason);
  has_changed_ = true;
  review_soon();
}

/// Packets move to another rail at once. They fall back to tcp only if there is none, since tcp may well share the
/// cable that has just died.
void ConnectionManager::choose_link() {
  link_ = nullptr;
  for (std::size_t rail = 0; rail < rails_.size() && link_ == nullptr; ++rail) {
    if (rails_[rail].is_up()) link_ = qp<PacketQp>(rail, 0);
  }
  control_.set_link(link_);
}

void ConnectionManager::fail_rail(std::size_t rail, const std::string& reason) {
  Rail& it = rails_[rail];
  review_soon();
  for (std::size_t index = 0; index < it.slots.size(); ++index) retire(rail, index, {reason});
  if (it.is_up()) it.state = Rail::State::down;
  it.failure = reason;
  has_changed_ = true;
  log(environment_.config, LogLevel::debug, "rail ", it.port->name(), " is down: ", reason);
  if (!plan_ || !is_open()) return;
  // A rail that has never answered gives its place to a spare, if there is one.
  if (!it.was_up() && dialers_.size() < rails_.size()) return start_dialling(dialers_.size());
  dialers_[rail]->on_failure();
}

void ConnectionManager::on_wakeup() {
  for (std::size_t rail = 0; rail < rails_.size() && is_open(); ++rail) {
    Rail& it = rails_[rail];
    if (rail < dialers_.size()) dialers_[rail]->on_wakeup();
    for (const Slot& slot : it.slots) {
      if (slot.qp) slot.qp->check_async_events();
    }
    if (!it.card || it.port_events == it.card->port_events()) continue;
    it.port_events = it.card->port_events();
    const Result<PathRecord> path =
        attempt([&] { return PathRecord::from(it.card->context(), *it.port, it.path.remote, environment_.config); });
    if (it.has_qps() && (!path || it.card->is_dead())) fail_rail(rail, path ? "the device has failed" : path.message());
    if (path && rail < dialers_.size() && dialers_[rail]->is_pausing() && !it.card->is_dead()) dialers_[rail]->dial();
  }
}

void ConnectionManager::close() {
  WEFT_ASSERT(is_open());
  state_ = State::closing;
  for (const auto& dialer : dialers_) dialer->stop();
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    for (std::size_t index = 1; index < rails_[rail].slots.size(); ++index) retire(rail, index, {});
  }
  review_soon();
}

// The client is told of changes only from this deferred call, so it never runs inside a queue pair's own code.

void ConnectionManager::review() {
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) review_rail(rail);
  if (std::exchange(has_changed_, false)) client_.on_qps_changed();
  for (const std::string& loss : std::exchange(losses_, {})) client_.sink->on_path_lost(loss);
  review_retired();
}

void ConnectionManager::review_rail(std::size_t rail) {
  Rail& it = rails_[rail];
  for (std::size_t index = 0; index < it.slots.size(); ++index) {
    Slot& slot = it.slots[index];
    if (!slot.qp) continue;
    if (slot.qp->has_failed()) {
      const Fault fault = slot.qp->fault();
      // A request can be at fault only on a path that has worked.
      const bool is_rail_fault = fault.is_rail_fault || index == 0 || (plan_ && !slot.is_established());
      is_rail_fault ? fail_rail(rail, fault.reason) : retire(rail, index, fault);
    } else if (slot.state == Slot::State::probing && slot.qp->has_done(1)) {
      slot.state = Slot::State::established;
      has_changed_ = true;
      control_.send(Established{slot.qp->id()});
    }
  }
  if (!it.is_up() && !it.slots.empty() && std::ranges::all_of(it.slots, &Slot::is_established)) {
    it.state = Rail::State::up;
    has_changed_ = true;
    if (plan_) dialers_[rail]->on_up();
    if (link_ == nullptr) choose_link();
  }
  if (plan_ && is_open() && it.has_qps()) dial_qps(rail);
}

void ConnectionManager::review_retired() {
  // Handing work back may retire more queue pairs, and so may the completions that a pair has left behind.
  for (std::size_t index = 0; index < retired_.size();) {
    QueuePair& qp = *retired_[index].qp;
    const bool is_drained = qp.is_drained();
    if (is_drained) qp.queue().drain();
    if (is_drained && qp.give_back(retired_[index].is_closed_at_peer || !is_open(),
                                   is_open() ? ChunkStatus::path_lost : ChunkStatus::dropped)) {
      retired_.erase(retired_.begin() + static_cast<std::ptrdiff_t>(index));
      continue;
    }
    if (!is_drained && !drain_timer_.is_set()) environment_.loop.set(drain_timer_, std::chrono::milliseconds{10});
    ++index;
  }
  const auto has_work = [](const Retired& each) { return each.qp->id().index != 0; };
  if (state_ != State::closing || std::ranges::any_of(retired_, has_work)) return;
  state_ = State::closed;
  client_.on_qps_closed();
}

}  // namespace weft::detail::verbs

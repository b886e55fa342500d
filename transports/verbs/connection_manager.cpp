// Opening, probing and retiring queue pairs.
#include "transports/verbs/connection_manager.hpp"

#include <bit>

#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"
#include "transports/verbs/rail_dialer.hpp"

namespace weft::detail::verbs {
namespace {

/// Queue pairs that are being closed. Each rail and path that fails at once makes one.
constexpr std::size_t most_retired = 4096;
/// RoCE v2 folds a label into 14 bits of UDP source port. Labels up to here all give different ports, and 0 is none.
constexpr std::uint32_t distinct_labels = 0x3fff;
constexpr std::size_t standing_rails = 2;

/// Whether a queue pair that was connected by the one would still work.
bool is_same_way(const PathRecord& one, const PathRecord& other) noexcept {
  const auto way = [](const PathRecord& path) {
    return std::tuple(path.gid_index, path.pkey_index, shared_pkey(path.local, path.remote), path.local.gid,
                      path.local.lid, path.local.mtu, path.remote.gid, path.remote.lid, path.remote.mtu);
  };
  return way(one) == way(other);
}

}  // namespace

ConnectionManager::ConnectionManager(const Environment& environment, LaneSetup& setup, ControlChannel& control,
                                     QpClient& client)
    : environment_(environment),
      resources_(resources_of(environment)),
      is_dialler_(setup.is_connecting_side),
      their_ports_(setup.theirs.ports.begin(),
                   setup.theirs.ports.begin() + std::min<std::size_t>(setup.theirs.count, PortOffer::max_ports)),
      hints_(std::move(setup.hints)),
      home_(setup.mine.home),
      their_home_(setup.theirs.home),
      chooser_(std::move(setup.map).value()),
      control_(control),
      client_(client) {
  resources_.add(*this);
  ports_.reserve(setup.ports.size());
  for (PortDescription& port : setup.ports) {
    std::shared_ptr<Card> card = resources_.cards->of(port);
    resources_.listen_to(card);
    ports_.push_back({std::move(port), std::move(card)});
  }
}

ConnectionManager::~ConnectionManager() {
  const auto let_drain = [](std::unique_ptr<QueuePair>& pair) {
    if (pair && pair->id().index == 0) pair->queue().destroy_when_drained(pair);
  };
  for (Retired& each : retired_) let_drain(each.qp);
  for (Rail& rail : rails_) {
    let_drain(rail.slots.front().qp);
  }
}

void ConnectionManager::start() {
  on_wakeup();  // A port may have changed since it was offered.
  review_soon();
}

void ConnectionManager::probe_rails() {
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    if (PacketQp* first = rails_[rail].is_up() ? qp<PacketQp>(rail, 0) : nullptr) first->probe();
  }
}

// Wanting.

RailSet ConnectionManager::any_rails() const noexcept {
  RailSet up = 0;
  for (std::size_t rail = 0; rail < rails_.size() && std::cmp_less(std::popcount(up), widest_choice()); ++rail) {
    if (rails_[rail].is_up()) up |= rail_bit(rail);
  }
  return up;
}

void ConnectionManager::want_rail(std::size_t pair) {
  if (!is_open() || chooser_.has_rail(pair) || rails_.size() == most_rails) return;
  const auto number = static_cast<std::uint32_t>(pair);
  if (!is_dialler_) return control_.send(RailWanted{number});
  const RailHints& hints = hints_[chooser_.map().rails()[pair].local];
  add_rail(pair, hints);
  control_.send(RailAdded{hints.min_chunk, number, static_cast<std::uint16_t>(hints.paths),
                          static_cast<std::uint16_t>(hints.read_paths)});
}

void ConnectionManager::add_rail(std::size_t pair, const RailHints& hints) {
  dialers_.push_back(std::make_unique<RailDialer>(*this, rails_.size()));
  Rail& it = rails_.emplace_back();
  it.pair = pair;
  it.port = &ports_[ports_of(it).local].description;
  it.card = ports_[ports_of(it).local].card;
  it.hints = hints;
  it.slots.resize(1 + hints.read_paths);
  it.slots.front().is_wanted = true;
  chooser_.on_added(pair, rails_.size() - 1);
  has_changed_ = true;
  review_soon();
}

void ConnectionManager::want_path(std::size_t rail, std::size_t index) {
  if (std::exchange(rails_[rail].slots[index].is_wanted, true) || !is_open()) return;
  if (is_dialler_) return review_soon();
  control_.send(PathWanted{static_cast<std::uint16_t>(rail), static_cast<std::uint16_t>(index)});
}

// Reports.

bool ConnectionManager::has_tried_all() const noexcept {
  return !chooser_.has_untried() && std::ranges::none_of(rails_, [](const Rail& rail) { return rail.failure.empty(); });
}

std::string ConnectionManager::failures() const {
  std::string text;
  for (const Rail& rail : rails_) {
    text += concat(text.empty() ? "" : "; ", "rail ", rail.port->name(), ": ",
                   rail.failure.empty() ? "no answer yet" : rail.failure);
  }
  return text;
}

std::vector<std::string> ConnectionManager::remarks() const {
  std::vector<std::string> lines = chooser_.map().remarks();
  for (const Rail& rail : rails_) {
    const std::string state = rail.is_up() ? rail.hints.reason : rail.failure.empty() ? "being dialled" : rail.failure;
    lines.push_back(
        concat("rail ", rail.port->name(), " to ", their_ports_[ports_of(rail).remote].name.text(), ": ", state));
    if (rail.mtu_limit != largest_mtu) {
      lines.back() += concat(". Its MTU is ", 128U << rail.mtu_limit,
                             ", since larger packets vanish: give the switches on the way the ports' MTU");
    }
  }
  return lines;
}

// Opening.

PathRecord ConnectionManager::find_path(const Rail& rail) const {
  if (rail.card->is_dead()) Error{Errc::unreachable, "the device has failed"}.raise();
  return PathRecord::from(rail.card->context(), *rail.port, their_ports_[ports_of(rail).remote], environment_.config);
}

/// Comes before a rail's first queue pair. Throws.
void ConnectionManager::prepare(Rail& rail) {
  Port& port = ports_[ports_of(rail).local];
  if (port.card->is_dead()) {
    // A device that has been reset has to be opened anew.
    if (resources_.cards->of(port.description)->is_dead()) resources_.cards->ports(environment_.config);
    if (const std::shared_ptr<Card> card = resources_.cards->of(port.description); !card->is_dead()) {
      resources_.listen_to(card);
      port.card = card;
      port.events = UINT64_MAX;  // It may have another address by now.
      ring_event_fd(resources_.wakeup()->get());
    }
  }
  rail.card = port.card;
  rail.path = find_path(rail);
}

/// Null if a path has been refused. Throws if the whole rail is at fault.
QueuePair* ConnectionManager::make_qp(const QpId& id, std::uint32_t flow_label) {
  Rail& rail = rails_[id.rail];
  const QueuePair::Setup setup{
      resources_,    rail.card, rail.path, id, flow_label, client_, Callback::to<&ConnectionManager::review_soon>(this),
      rail.mtu_limit};
  std::unique_ptr<QueuePair> qp;
  if (id.index == 0) {
    qp = std::make_unique<PacketQp>(setup);
  } else if (const Result<void> made = attempt([&] { qp = std::make_unique<BulkQp>(setup); }); !made) {
    rail.card->read_events();
    if (rail.card->is_dead()) made.failure().raise();
    control_.send(PathRefused{id}, made.message());
    do_without(id.rail, id.index, made.message());
    return nullptr;
  }
  rail.slots[id.index] = {std::move(qp), id.epoch, Slot::State::opening, true};
  return rail.slots[id.index].qp.get();
}

void ConnectionManager::do_without(std::size_t rail, std::size_t index, const std::string& reason) {
  retire(rail, index, {reason, false});
  Slot& slot = rails_[rail].slots[index];
  slot.is_wanted = false;
  slot.refusal = {Errc::out_of_resources, reason};
  slot.refused_until = time_after(std::chrono::seconds{10});
  has_changed_ = true;
  review_soon();
}

void ConnectionManager::dial_qps(std::size_t rail) {
  Rail& it = rails_[rail];
  const Result<void> dialled = attempt([&] {
    if (!it.has_qps()) {
      prepare(it);
      dialers_[rail]->first_label = random_value<std::uint16_t>();
    }
    for (std::uint16_t index = 0; index < it.slots.size(); ++index) {  // NOLINT(bugprone-too-small-loop-variable)
      if (it.slots[index].qp || !it.slots[index].is_wanted) continue;
      const QpId id{static_cast<std::uint16_t>(rail), index, it.slots[index].epoch + 1};
      if (const QueuePair* qp = make_qp(id, 1 + (dialers_[rail]->first_label + index) % distinct_labels))
        control_.send(Open{id, qp->address()});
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
  const auto as = [&]<class Record>(Record record) { return take_front(body, record) && on(record, body); };
  switch (type) {
    case ControlType::rail_added:
      return !is_dialler_ && as(RailAdded{});
    case ControlType::rail_failed:
      return !is_dialler_ && as(RailFailed{});
    case ControlType::rail_wanted:
      return is_dialler_ && as(RailWanted{});
    case ControlType::path_wanted:
      return is_dialler_ && as(PathWanted{});
    case ControlType::path_refused:
      return as(PathRefused{});
    case ControlType::port_changed:
      return as(PortChanged{});
    case ControlType::open:
      return !is_dialler_ && as(Open{});
    case ControlType::opened:
      return is_dialler_ && as(Opened{});
    case ControlType::established:
      return !is_dialler_ && as(Established{});
    case ControlType::closed:
      return as(Closed{});
    default:
      return false;
  }
}

bool ConnectionManager::on(const RailAdded& record, Bytes /*rest*/) {
  if (!record.is_well_formed(chooser_.map().rails().size()) || chooser_.has_rail(record.pair) ||
      rails_.size() == most_rails)
    return false;
  add_rail(record.pair, {record.put_paths, record.read_paths, record.min_chunk, "as the connecting side chose"});
  return true;
}

bool ConnectionManager::on(const RailFailed& record, Bytes reason) {
  if (record.rail >= rails_.size() || rails_[record.rail].is_up()) return false;
  Rail& rail = rails_[record.rail];
  if (record.is_only_late == 0 && rail.failure.empty()) rail.failure = "at the peer, " + reason_in(reason);
  note_failure(rail);
  return true;
}

bool ConnectionManager::on(const RailWanted& record, Bytes /*rest*/) {
  if (record.pair >= chooser_.map().rails().size()) return false;
  want_rail(record.pair);
  return true;
}

bool ConnectionManager::on(const PathWanted& record, Bytes /*rest*/) {
  if (record.rail >= rails_.size() || record.index >= rails_[record.rail].slots.size()) return false;
  want_path(record.rail, record.index);
  return true;
}

bool ConnectionManager::on(const PathRefused& record, Bytes reason) {
  const QpId& id = record.qp;
  if (id.rail >= rails_.size() || id.index == 0 || id.index >= rails_[id.rail].slots.size()) return false;
  // A later `Open` gets an answer of its own.
  if (is_dialler_ && id.epoch != rails_[id.rail].slots[id.index].epoch) return true;
  do_without(id.rail, id.index, "at the peer, " + reason_in(reason));
  return true;
}

bool ConnectionManager::on(const Open& record, Bytes /*rest*/) {
  const QpId& id = record.qp;
  if (id.rail >= rails_.size() || id.index >= rails_[id.rail].slots.size()) return false;
  Rail& rail = rails_[id.rail];
  Slot& slot = rail.slots[id.index];
  if (slot.qp) return false;
  const Result<void> made = attempt([&] {
    if (Clock::now() < rail.refuses_until) Error{Errc::unreachable, rail.failure}.raise();
    if (!rail.has_qps()) prepare(rail);
    make_qp(id, record.pair.flow_label & distinct_labels);
  });
  if (made) return on(Opened{id, record.pair}, {});
  control_.send(Closed{id, 1}, made.message());
  fail_rail(id.rail, made.message());
  return true;
}

bool ConnectionManager::on(const Opened& record, Bytes /*rest*/) {
  Slot* slot = find(record.qp);
  if (slot == nullptr || slot->state != Slot::State::opening) return true;
  slot->state = Slot::State::resolving;
  slot->theirs = record.pair;
  dialers_[record.qp.rail]->resolve();
  return true;
}

void ConnectionManager::on_resolved(std::size_t rail, const Error& failure) {
  Rail& it = rails_[rail];
  const Clock::time_point start = Clock::now();
  const Result<void> connected = attempt([&] {
    for (Slot& slot : it.slots) {
      if (slot.state != Slot::State::resolving) continue;
      if (failure) failure.raise();
      slot.qp->connect(slot.theirs);
      slot.state = Slot::State::probing;
      is_dialler_ ? slot.qp->prove() : control_.send(Opened{slot.qp->id(), slot.qp->address()});
      if (is_dialler_ && it.failure.empty() && !it.was_up()) dialers_[rail]->on_first_probe();
    }
  });
  if (connected) return;
  // If the kernel has blocked this worker after all, a peer must not be able to repeat that.
  it.refuses_until = start + 10 * (Clock::now() - start);
  fail_rail(rail, connected.message());
}

bool ConnectionManager::on(const Established& record, Bytes /*rest*/) {
  Slot* slot = find(record.qp);
  if (slot == nullptr) return true;
  has_changed_ = true;
  if (slot->state != Slot::State::probing) return false;
  slot->state = Slot::State::established;
  check_if_up(record.qp.rail);
  return true;
}

void ConnectionManager::on_late(std::size_t rail) {
  resources_.drain();  // The worker may not have been driven for a while.
  const Slot& first = rails_[rail].slots.front();
  if (!is_open() || !first.qp || first.qp->has_done(1)) return;
  control_.send(RailFailed{static_cast<std::uint32_t>(rail), 1});
  note_failure(rails_[rail]);
}

// Retiring.

bool ConnectionManager::on(const Closed& record, Bytes reason) {
  const QpId& id = record.qp;
  if (const Slot* slot = find(id)) {
    // A rail ends with its first queue pair, unless that is only dialled again with a smaller MTU.
    const bool ends_rail = id.index == 0 && (is_dialler_ || slot->is_established());
    const Fault fault{"at the peer, " + reason_in(reason), record.is_rail_fault != 0 || ends_rail};
    fault.is_rail_fault ? fail_rail(id.rail, fault.reason) : retire(id.rail, id.index, fault);
  }
  for (Retired& each : retired_) each.is_closed_at_peer |= each.qp->id() == id;
  return true;
}

void ConnectionManager::retire(std::size_t rail, std::size_t index, const Fault& fault) {
  Slot& slot = rails_[rail].slots[index];
  if (!slot.qp) return;
  const QpId id = slot.qp->id();
  // A rail that has no path yet counts as one.
  const bool is_counted = index != 0 || std::ranges::count_if(rails_[rail].slots, &Slot::is_established) == 1;
  if (is_counted && qp<QueuePair>(rail, index) != nullptr && is_open())
    losses_.push_back(concat("a queue pair on ", rails_[rail].port->name(), ": ", fault.reason));
  const bool was_link = link_ == slot.qp.get();
  slot.qp->stop();
  retired_.push_back({std::move(slot.qp), false});
  slot = {nullptr, id.epoch, Slot::State::opening, true};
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
  if (link_ != nullptr && !is_open()) link_->trust_the_card();
  control_.set_link(link_);
}

void ConnectionManager::fail_rail(std::size_t rail, const std::string& reason) {
  Rail& it = rails_[rail];
  review_soon();
  for (std::size_t index = 0; index < it.slots.size(); ++index) retire(rail, index, {reason});
  for (Slot& slot : it.slots) slot.refusal = {};
  if (it.is_up()) it.state = Rail::State::down;
  it.failure = reason;
  it.mtu_limit = largest_mtu;
  note_failure(it);
  log(environment_.config, LogLevel::debug, "rail ", it.port->name(), " is down: ", reason);
  if (!is_dialler_ || !is_open()) return;
  control_.send(RailFailed{static_cast<std::uint32_t>(rail), 0}, reason);
  dialers_[rail]->on_failure(!it.was_up() && !ports_of(it).is_straight && has_rail());
}

void ConnectionManager::note_failure(Rail& rail) {
  chooser_.set(rail.pair, rail.was_up() ? RailState::down : RailState::unanswered);
  has_changed_ = true;
  review_soon();
}

// Ports that change.

void ConnectionManager::on_wakeup() {
  if (!is_open()) return;
  for (std::size_t index = 0; index < ports_.size(); ++index) {
    Port& port = ports_[index];
    const std::uint64_t events = port.card->port_events();
    if (std::exchange(port.events, events) != events) refresh_port(index);
  }
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    dialers_[rail]->on_wakeup();
    for (const Slot& slot : rails_[rail].slots) {
      if (slot.qp) slot.qp->check_async_events();
    }
  }
}

void ConnectionManager::refresh_port(std::size_t index) {
  Port& port = ports_[index];
  const Result<std::span<const PortDescription>> all =
      attempt([&] { return resources_.ports_of(port.card, environment_.config); });
  for (const PortDescription& now : all ? *all : std::span<const PortDescription>{}) {
    const PortAddress& before = port.description.address;
    // While a link comes up, its port has only a link-local GID for a moment.
    const bool is_alike = now.address.fabric == before.fabric &&
                          (before.fabric == Fabric::infiniband || kind_of(now.address.gid) == kind_of(before.gid));
    if (now.number != port.description.number || !now.problem.empty() || !is_alike) continue;
    port.description = now;
    control_.send(PortChanged{index, now.address});
  }
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    if (ports_of(rails_[rail]).local == index) check_path(rail);
  }
}

bool ConnectionManager::on(const PortChanged& record, Bytes /*rest*/) {
  if (record.port >= their_ports_.size()) return false;
  their_ports_[record.port] = record.address;
  // Checking a path takes slow system calls, so a peer must not set their pace.
  static_assert(PortOffer::max_ports <= 32);
  their_changed_ports_ |= 1U << record.port;
  if (!port_timer_.is_set()) environment_.loop.set(port_timer_, std::chrono::milliseconds{10});
  return true;
}

void ConnectionManager::check_their_ports() {
  const std::uint32_t changed = std::exchange(their_changed_ports_, 0);
  for (std::size_t rail = 0; rail < rails_.size() && state_ != State::closed; ++rail) {
    if ((changed >> ports_of(rails_[rail]).remote & 1U) != 0) check_path(rail);
  }
}

/// A queue pair keeps the addresses and the key that it was connected with, and would find out only by a time-out.
void ConnectionManager::check_path(std::size_t rail) {
  const Rail& it = rails_[rail];
  const Result<PathRecord> path = attempt([&] { return find_path(it); });
  if (it.has_qps() && !(path && is_same_way(*path, it.path)))
    fail_rail(rail, path ? "the address or the partition of a port has changed" : path.message());
  if (path) dialers_[rail]->end_pause();
}

void ConnectionManager::close() {
  WEFT_ASSERT(is_open());
  state_ = State::closing;
  for (const auto& dialer : dialers_) dialer->stop();
  if (link_ != nullptr) link_->trust_the_card();
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    for (std::size_t index = 1; index < rails_[rail].slots.size(); ++index) retire(rail, index, {});
  }
  review_soon();
}

// The client is told of changes only from this deferred call, so it never runs inside a queue pair's own code.

void ConnectionManager::review() {
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) review_rail(rail);
  if (is_dialler_ || has_rail()) rails_between(home_, their_home_, standing_rails);
  if (std::exchange(has_changed_, false)) client_.on_qps_changed();
  for (const std::string& loss : std::exchange(losses_, {})) client_.sink->on_path_lost(loss);
  review_retired();
}

void ConnectionManager::review_rail(std::size_t rail) {
  Rail& it = rails_[rail];
  for (std::size_t index = 0; index < it.slots.size(); ++index) {
    Slot& slot = it.slots[index];
    if (!slot.qp) continue;
    if (slot.qp->fault().smaller_mtu != 0) {
      const Fault fault = slot.qp->fault();
      it.mtu_limit = std::min(it.mtu_limit, fault.smaller_mtu);
      log(environment_.config, LogLevel::info, "rail ", it.port->name(), " tries a smaller MTU: ", fault.reason);
      retire(rail, index, fault);
    } else if (slot.qp->has_failed()) {
      const Fault fault = slot.qp->fault();
      // A request can be at fault only on a path that has worked.
      const bool is_rail_fault = fault.is_rail_fault || index == 0 || (is_dialler_ && !slot.is_established());
      is_rail_fault ? fail_rail(rail, fault.reason) : retire(rail, index, fault);
    } else if (is_dialler_ && slot.state == Slot::State::probing && slot.qp->is_proven()) {
      slot.state = Slot::State::established;
      has_changed_ = true;
      control_.send(Established{slot.qp->id()});
    }
  }
  check_if_up(rail);
  if (is_dialler_ && is_open() && !dialers_[rail]->is_pausing()) dial_qps(rail);
}

void ConnectionManager::check_if_up(std::size_t rail) {
  Rail& it = rails_[rail];
  const auto is_ready = [](const Slot& slot) { return slot.is_established() || !slot.is_wanted; };
  if (it.is_up() || !std::ranges::all_of(it.slots, is_ready)) return;
  it.state = Rail::State::up;
  chooser_.set(it.pair, RailState::up);
  has_changed_ = true;
  dialers_[rail]->on_up();
  if (link_ == nullptr) choose_link();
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

// Opening, proving and retiring lines.
#include "transports/verbs/switchboard.hpp"

#include "engine/observe/log.hpp"
#include "transports/verbs/dialer.hpp"

namespace weft::detail::verbs {
namespace {

constexpr unsigned most_paths = 64;
/// RoCE v2 folds a label into 14 bits of UDP source port. Labels up to here all give different ports, and 0 is none.
constexpr std::uint32_t distinct_labels = 0x3fff;

}  // namespace

Switchboard::Switchboard(const Environment& environment, LaneSetup& setup, PacketSender& sender, Client& client,
                         RdmaMetrics& metrics)
    : environment_(environment),
      hub_(*environment.rdma),
      ports_(std::move(setup.ports)),
      plan_(std::move(setup.plan)),
      sender_(sender),
      client_(client),
      metrics_(metrics),
      rails_(plan_ ? plan_->rails.size() : ports_.size()) {
  hub_.add(*this);
  if (!plan_) return;
  offer_ = std::make_unique<PortOffer>(setup.offer);
  for (std::size_t rail = 0; rail < plan_->used; ++rail) start_dialling(rail);
}

Switchboard::~Switchboard() = default;

void Switchboard::set_up(std::size_t rail, std::size_t port, const PortAddress& remote, const RailHints& hints) {
  Rail& it = rails_[rail];
  it.port = &ports_[port];
  it.card = hub_.cards->of(*it.port);
  it.port_events = it.card->port_events();
  it.course.remote = remote;
  it.hints = hints;
  it.slots.resize(1 + hints.read_paths);
}

void Switchboard::start_dialling(std::size_t rail) {
  const RailChoice& choice = plan_->rails[rail];
  set_up(rail, choice.local, offer_->ports[choice.remote], choice.hints);
  dialers_.push_back(std::make_unique<Dialer>(*this, rail));
  dialers_.back()->dial();
}

// What it says of itself.

bool Switchboard::has_tried_all() const noexcept {
  return std::ranges::none_of(rails_, [](const Rail& rail) { return rail.failure.empty(); });
}

std::string Switchboard::failures() const {
  std::string text;
  for (const Rail& rail : rails_) {
    if (rail.port == nullptr) continue;
    text += concat(text.empty() ? "" : "; ", "rail ", rail.port->name(), ": ",
                   rail.failure.empty() ? "no answer yet" : rail.failure);
  }
  return text;
}

std::vector<std::string> Switchboard::remarks() const {
  std::vector<std::string> lines = plan_ ? plan_->remarks : std::vector<std::string>{};
  for (const Rail& rail : rails_) {
    if (rail.port == nullptr) continue;
    const std::string state = rail.is_up ? rail.hints.reason : rail.failure.empty() ? "being dialled" : rail.failure;
    lines.push_back(concat("rail ", rail.port->name(), " to ", rail.course.remote.name.text(), ": ", state));
  }
  return lines;
}

// Opening.

Line& Switchboard::make_line(const LineId& id, std::uint32_t flow_label) {
  Rail& rail = rails_[id.rail];
  const QueuePair::Site site{hub_, rail.card, rail.course, flow_label, metrics_};
  const Line::Wiring wiring{client_, Callback::to<&Switchboard::review_soon>(this)};
  std::unique_ptr<Line> line;
  if (id.index == 0) line = std::make_unique<PacketLine>(site, wiring);
  if (id.index != 0) line = std::make_unique<BulkLine>(site, wiring, id.rail);
  rail.slots[id.index] = {std::move(line), id.epoch};
  return *rail.slots[id.index].line;
}

void Switchboard::dial_lines(std::size_t rail) {
  const Rail& it = rails_[rail];
  const Result<void> dialled = attempt([&] {
    for (std::uint16_t index = 0; index < it.slots.size(); ++index) {  // NOLINT(bugprone-too-small-loop-variable)
      if (it.slots[index].line) continue;
      const LineId id{static_cast<std::uint16_t>(rail), index, it.slots[index].epoch + 1};
      const Line& line = make_line(id, 1 + (dialers_[rail]->first_label + index) % distinct_labels);
      sender_.say(Open{.line = id,
                       .pair = line.pair().address(),
                       .port = it.port->address,
                       .min_chunk = it.hints.min_chunk,
                       .offered_port = static_cast<std::uint16_t>(plan_->rails[rail].remote),
                       .put_paths = static_cast<std::uint16_t>(it.hints.paths),
                       .read_paths = static_cast<std::uint16_t>(it.hints.read_paths)});
    }
  });
  if (!dialled) fail_rail(rail, dialled.message());
}

Switchboard::Slot* Switchboard::find(const LineId& id) noexcept {
  if (id.rail >= rails_.size() || id.index >= rails_[id.rail].slots.size()) return nullptr;
  Slot& slot = rails_[id.rail].slots[id.index];
  return slot.line && slot.epoch == id.epoch ? &slot : nullptr;
}

bool Switchboard::on(RecordType type, Bytes body) {
  review_soon();
  if (Open record; type == Open::type) return !plan_ && take_front(body, record) && on(record);
  if (Opened record; type == Opened::type && plan_ && take_front(body, record)) {
    on(record);
  } else if (Proven proven; type == Proven::type && !plan_ && take_front(body, proven)) {
    if (Slot* slot = find(proven.line)) slot->is_proven = has_changed_ = true;
  } else if (Closed closed; type == Closed::type && take_front(body, closed)) {
    on(closed, body);
  } else {
    return false;
  }
  return true;
}

bool Switchboard::on(const Open& record) {
  const LineId& id = record.line;
  if (id.rail >= rails_.size() || record.offered_port >= ports_.size() || record.put_paths == 0 ||
      record.put_paths > record.read_paths || record.read_paths > most_paths)
    return false;
  Rail& rail = rails_[id.rail];
  if (rail.port == nullptr) {
    set_up(id.rail, record.offered_port, record.port,
           {record.put_paths, record.read_paths, record.min_chunk, "as the connecting side chose"});
  }
  if (id.index >= rail.slots.size() || rail.slots[id.index].line) return false;
  const Result<void> opened = attempt([&] {
    rail.course = Course::from(rail.card->context(), *rail.port, rail.course.remote, environment_.config);
    QueuePair& pair = make_line(id, record.pair.flow_label & distinct_labels).pair();
    pair.connect(record.pair);
    sender_.say(Opened{id, pair.address()});
  });
  if (opened) return true;
  if (!rail.slots[id.index].line) sender_.say(Closed{id, 1}, opened.message());
  fail_rail(id.rail, opened.message());
  return true;
}

void Switchboard::on(const Opened& record) {
  Slot* slot = find(record.line);
  if (slot == nullptr || std::exchange(slot->is_connected, true)) return;
  QueuePair& pair = slot->line->pair();
  const Result<void> connected = attempt([&] { pair.connect(record.pair); });
  connected ? pair.probe() : pair.fail({connected.message()});
}

// Retiring.

void Switchboard::on(const Closed& record, Bytes reason) {
  const LineId& id = record.line;
  if (find(id) != nullptr) {
    const Fault fault{"at the peer, " + reason_in(reason), record.is_rail_fault != 0};
    fault.is_rail_fault ? fail_rail(id.rail, fault.reason) : retire(id.rail, id.index, fault);
  }
  for (Retired& each : retired_)
    each.is_shut_at_peer |= each.id.rail == id.rail && each.id.index == id.index && each.id.epoch == id.epoch;
}

void Switchboard::retire(std::size_t rail, std::size_t index, const Fault& fault) {
  Slot& slot = rails_[rail].slots[index];
  if (!slot.line) return;
  const LineId id{static_cast<std::uint16_t>(rail), static_cast<std::uint16_t>(index), slot.epoch};
  if (index != 0 && line(rail, index) != nullptr && !is_closing_)
    losses_.push_back(concat("a queue pair on ", rails_[rail].port->name(), ": ", fault.reason));
  const bool was_carrier = sender_.carrier() == slot.line.get();
  slot.line->pair().stop();
  retired_.push_back({std::move(slot.line), id, false});
  slot = {nullptr, id.epoch};
  if (was_carrier) choose_carrier();
  if (!is_closing_) sender_.say(Closed{id, fault.is_rail_fault ? 1U : 0U}, fault.reason);
  has_changed_ = true;
  review_soon();
}

/// At once, and tcp only if there is no rail: it may well lie on the link that has just died.
void Switchboard::choose_carrier() {
  Line* first = nullptr;
  for (std::size_t rail = 0; rail < rails_.size() && first == nullptr; ++rail) {
    if (rails_[rail].is_up) first = line(rail, 0);
  }
  sender_.carry_on(static_cast<PacketLine*>(first));
}

void Switchboard::fail_rail(std::size_t rail, const std::string& reason) {
  Rail& it = rails_[rail];
  review_soon();
  for (std::size_t index = 0; index < it.slots.size(); ++index) retire(rail, index, {reason});
  it.is_up = false;
  it.failure = reason;
  has_changed_ = true;
  log(environment_.config, LogLevel::debug, "rail ", it.port->name(), " is down: ", reason);
  if (!plan_ || is_closing_) return;
  // A rail that has never answered gives its place to a spare, if there is one.
  if (!it.was_up && dialers_.size() < rails_.size()) return start_dialling(dialers_.size());
  dialers_[rail]->on_failure();
}

void Switchboard::on_bell() {
  for (std::size_t rail = 0; rail < rails_.size() && !is_closing_; ++rail) {
    Rail& it = rails_[rail];
    if (rail < dialers_.size()) dialers_[rail]->on_bell();
    for (const Slot& slot : it.slots) {
      if (slot.line) slot.line->pair().hear_news();
    }
    if (!it.card || it.port_events == it.card->port_events()) continue;
    it.port_events = it.card->port_events();
    const Result<Course> course =
        attempt([&] { return Course::from(it.card->context(), *it.port, it.course.remote, environment_.config); });
    if (it.has_lines() && (!course || it.card->is_dead()))
      fail_rail(rail, course ? "the device has failed" : course.message());
    if (course && rail < dialers_.size() && dialers_[rail]->is_pausing() && !it.card->is_dead()) dialers_[rail]->dial();
  }
}

void Switchboard::close() {
  is_closing_ = true;
  for (const auto& dialer : dialers_) dialer->stop();
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    for (std::size_t index = 1; index < rails_[rail].slots.size(); ++index) retire(rail, index, {});
  }
  review_soon();
}

// All that the client hears, it hears from here, outside every line's own code.

void Switchboard::review() {
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) review_rail(rail);
  if (std::exchange(has_changed_, false)) client_.on_lines_changed();
  for (const std::string& loss : std::exchange(losses_, {})) client_.on_line_lost(loss);
  review_retired();
}

void Switchboard::review_rail(std::size_t rail) {
  Rail& it = rails_[rail];
  for (std::size_t index = 0; index < it.slots.size(); ++index) {
    Slot& slot = it.slots[index];
    if (!slot.line) continue;
    if (const std::optional<Fault> fault = slot.line->pair().fault()) {
      // A request can be at fault only on a path that has worked.
      const bool is_rails = fault->is_rail_fault || index == 0 || (plan_ && !slot.is_proven);
      is_rails ? fail_rail(rail, fault->reason) : retire(rail, index, *fault);
    } else if (plan_ && !slot.is_proven && slot.line->pair().has_done(1)) {
      slot.is_proven = has_changed_ = true;
      sender_.say(Proven{{static_cast<std::uint16_t>(rail), static_cast<std::uint16_t>(index), slot.epoch}});
    }
  }
  if (!it.is_up && !it.slots.empty() && std::ranges::all_of(it.slots, &Slot::is_proven)) {
    it.is_up = it.was_up = has_changed_ = true;
    if (plan_) dialers_[rail]->on_up();
    if (sender_.carrier() == nullptr) choose_carrier();
  }
  if (plan_ && !is_closing_ && it.has_lines()) dial_lines(rail);
}

void Switchboard::review_retired() {
  // Handing work back may retire more lines, and so may the completions that a pair has left behind.
  for (std::size_t index = 0; index < retired_.size();) {
    Line& line = *retired_[index].line;
    const bool is_drained = line.pair().is_drained();
    if (is_drained) line.pair().queue().drain();
    if (is_drained && line.give_back(retired_[index].is_shut_at_peer || is_closing_,
                                     is_closing_ ? ChunkStatus::dropped : ChunkStatus::path_lost)) {
      retired_.erase(retired_.begin() + static_cast<std::ptrdiff_t>(index));
      continue;
    }
    if (!is_drained && !drain_timer_.is_set()) environment_.loop.set(drain_timer_, std::chrono::milliseconds{10});
    ++index;
  }
  const auto has_work = [](const Retired& each) { return each.id.index != 0; };
  if (is_closing_ && std::ranges::none_of(retired_, has_work) && !std::exchange(has_closed_, true))
    client_.on_lines_closed();
}

}  // namespace weft::detail::verbs

// Tells the models when a message, a note or a withdrawal reaches a worker. Nothing else here knows the frames.
#include "actors/wire/frames.hpp"
#include "simulation/world.hpp"

namespace weft::simulation {

void Port::wake() { world_.wake(node_); }

void Port::on_end() {
  world_.simulator.trace("  ", node_names[node_], " ends its connection to ", node_names[peer_]);
  world_.history.sides[node_][peer_].ended = world_.simulator.step();
}

void Port::on_handled(std::optional<std::uint32_t> tally) {
  if (std::exchange(raised_early_, early_signals->raised()) == early_signals->raised()) return;
  world_.simulator.reach("a signal beside its data");
  if (const auto note = early_notes_.find(tally.value_or(last_tally_)); note != early_notes_.end())
    world_.memory.on_note_arrival(peer_, node_, note->second);
}

void Port::on_frame(detail::Bytes frame) {
  using detail::FrameKind;
  constexpr std::array names{"Eager",      "ReadyToSend", "ClearToSend", "Sent",    "Receipt",     "Withdraw", "Credit",
                             "packed put", "packed read", "PackedData",  "Atomic",  "Flush",       "Answer",   "Close",
                             "Staged",     "Delegated",   "NotePart",    "Reading", "EarlySignal", "TallyEnd"};
  const auto kind = static_cast<FrameKind>(frame.front());
  const auto name = static_cast<std::size_t>(kind);
  world_.simulator.trace("  ", name < names.size() ? names[name] : "a frame", " of ", frame.size(), " bytes from ",
                         node_names[peer_]);

  if (detail::NotePart head; kind == FrameKind::note && detail::take_front(frame, head)) {
    if (std::uint64_t id = 0; detail::take_front(frame, id)) world_.memory.on_note_arrival(peer_, node_, id);
  }
  if (detail::EarlySignal head; kind == FrameKind::early_signal && detail::take_front(frame, head)) {
    last_tally_ = head.tally;
    if (std::uint64_t id = 0; head.is_counter == 0 && detail::take_front(frame, id)) early_notes_[head.tally] = id;
  }
  if (detail::Eager head; kind == FrameKind::eager && detail::take_front(frame, head))
    world_.messages.on_arrival(peer_, node_, frame.size() - head.header_size, false, false);
  if (detail::ReadyToSend head; kind == FrameKind::ready_to_send && detail::take_front(frame, head)) {
    announced_[head.send_id] = &world_.messages.on_arrival(peer_, node_, head.size, true, head.has_payload == 0);
    if (head.has_payload == 0 && head.size < world_.nodes[peer_].eager_below)
      world_.simulator.reach("out of byte credit");
  }
  if (detail::Withdraw head; kind == FrameKind::withdraw && detail::take_front(frame, head)) {
    const auto found = announced_.find(head.send_id);
    world_.simulator.require(found != announced_.end() && found->second->stop, "a send was withdrawn unasked");
    found->second->withdrawn = world_.simulator.step();
  }
}

}  // namespace weft::simulation

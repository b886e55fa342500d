// The rules for messages.
#include "simulation/message_model.hpp"

#include "engine/support/containers.hpp"

namespace weft::simulation {
namespace {
/// How long a cancelled send waits for the receiver's word, as the guide has it.
constexpr Duration withdrawal_patience = 50ms;
}  // namespace

std::size_t MessageModel::free_size(NodeIndex receiver, std::size_t wanted) const {
  while (by_size_[receiver].contains(wanted)) ++wanted;
  return wanted;
}

SentMessage& MessageModel::add_message(NodeIndex sender, NodeIndex receiver, Arena& arena, std::size_t size) {
  SentMessage& sent = sent_.emplace_back();
  history_.begin(sent, sender, receiver);
  sent.payload = arena.source(sent.number, sent.number, size);
  by_size_[receiver][size] = &sent;
  return sent;
}

Receive& MessageModel::add_receive(NodeIndex node, NodeIndex source, Receive::Kind kind) {
  Receive& receive = receives_.emplace_back();
  history_.begin(receive, node, source);
  receive.kind = kind;
  return receive;
}

SentMessage& MessageModel::identify(NodeIndex receiver, std::uint64_t size) const {
  const auto found = by_size_[receiver].find(size);
  simulator_.require(found != by_size_[receiver].end(), "nobody sent ", node_names[receiver], " ", size, " bytes");
  return *found->second;
}

std::size_t MessageModel::count_untaken(NodeIndex receiver) const {
  return static_cast<std::size_t>(std::ranges::count_if(sent_, [&](const SentMessage& sent) {
    return sent.peer == receiver && !sent.is_active && !sent.is_taken && (sent.arrived != never || !sent.failure);
  }));
}

// As things happen.

SentMessage& MessageModel::on_arrival(NodeIndex sender, NodeIndex receiver, std::uint64_t size, bool is_announced,
                                      bool is_bare) {
  SentMessage& sent = identify(receiver, size);
  simulator_.trace("  #", sent.number, is_bare ? " is announced" : " arrives");
  simulator_.require(sent.node == sender && sent.arrived == never, "#", sent.number, " came twice, or by a wrong way");
  for (const SentMessage* other : arrivals_[receiver])
    simulator_.require(other->node != sender || other->number < sent.number, "#", other->number, " overtook #",
                       sent.number);
  simulator_.require(is_announced || !sent.was_stopped(), "#", sent.number, " was sent, though it was cancelled");
  sent.arrived = simulator_.step();
  sent.place = arrivals_[receiver].size();
  sent.is_announced = is_announced;
  sent.is_bare = is_bare;
  arrivals_[receiver].push_back(&sent);
  ++history_.sides[receiver][sender].held;
  return sent;
}

void MessageModel::on_sent(const SentMessage& sent) {
  sent.payload.reuse();
  if (!sent.failure) {
    if (sent.is_synchronous) simulator_.reach("a synchronous send");
    // A large active message is received once its payload is there, and its worker may go before the handler runs.
    if (sent.is_active && history_.is_destroyed[sent.peer]) return;
    simulator_.require(sent.is_delivered || !(sent.is_synchronous || sent.is_announced), "#", sent.number,
                       " succeeded before it was received");
    return;
  }
  const bool is_refused =
      sent.has_failed_with(Errc::closed) && sent.is_announced && history_.sides[sent.peer][sent.node].closed != never;
  if (is_refused) simulator_.reach("refused by a close");
  const bool is_unanswered =
      sent.has_failed_with(Errc::outcome_unknown) && sent.stop && sent.end_time >= sent.stop_time + withdrawal_patience;
  history_.require_explained(
      sent, is_refused || is_unanswered || (sent.has_failed_with(Errc::withdrawn) && sent.is_discarded));
}

void MessageModel::take(SentMessage& sent) {
  simulator_.require(sent.arrived != never, "#", sent.number, " was received before it came");
  simulator_.require(!std::exchange(sent.is_taken, true), "#", sent.number, " was received twice");
}

void MessageModel::deliver(SentMessage& sent, std::span<const std::byte> bytes) {
  simulator_.require(
      bytes.empty() || std::memcmp(bytes.data(), pattern_bytes(sent.number, bytes.size()).data(), bytes.size()) == 0,
      "#", sent.number, " was delivered with wrong bytes");
  sent.is_delivered = true;
  --history_.sides[sent.peer][sent.node].held;
}

void MessageModel::on_discarded(SentMessage& sent) {
  sent.is_discarded = true;
  --history_.sides[sent.peer][sent.node].held;
}

void MessageModel::on_received(Receive& receive, const Message* message, std::span<const std::byte> payload) {
  using Kind = Receive::Kind;
  const bool is_truncated = receive.has_failed_with(Errc::truncated);
  if (message == nullptr && !is_truncated) return on_failed(receive);

  SentMessage& sent = identify(receive.node, is_truncated ? receive.failure.real_size() : message->size);
  simulator_.trace("  #", receive.number, " has found #", sent.number);
  simulator_.require(receive.kind == Kind::of_claim ? receive.found == &sent : receive.fits(sent), "#", sent.number,
                     " does not fit #", receive.number);
  simulator_.require(
      is_truncated || (message->tag.value == sent.tag && message->source.name() == node_names[sent.node]), "#",
      receive.number, " tells a wrong tag or source");
  receive.found = &sent;
  if (receive.kind == Kind::probe) {
    simulator_.reach("a probe found a message");
    return simulator_.require(sent.arrived != never && !sent.is_taken, "#", receive.number, " saw what is not there");
  }
  if (receive.kind == Kind::of_claim) {
    simulator_.reach("a claim received");
  } else {
    take(sent);
    sent.taker = &receive;
    if (sent.arrived < receive.posted) simulator_.reach("an unexpected message");
    if (receive.mask != Match::all_bits) simulator_.reach("matched by a mask");
    if (receive.peer == anyone) simulator_.reach("matched from any source");
  }
  if (receive.kind == Kind::claim) return;
  if (receive.kind == Kind::allocating) {
    simulator_.require(payload.size() == sent.payload.size, "#", receive.number, " has a wrong size");
    return deliver(sent, payload);
  }

  const ArenaRange& buffer = receive.buffer;
  const std::size_t filled = std::min(buffer.size, sent.payload.size);
  simulator_.require(is_truncated == (filled < sent.payload.size), "#", receive.number, " is wrong about truncation");
  if (is_truncated) simulator_.reach("truncated");
  sent.is_cut_to_nothing = is_truncated && filled == 0;
  deliver(sent, buffer.bytes().first(filled));
  simulator_.require(ArenaRange{buffer.arena, buffer.offset + filled, buffer.size - filled}.is_blank(), "#",
                     receive.number, " was written beyond its message");
  buffer.reuse();
}

void MessageModel::on_failed(Receive& receive) {
  if (receive.was_stopped()) simulator_.reach("a receive cancelled");
  if (receive.buffer.arena != nullptr) {
    if (receive.was_stopped() && !receive.buffer.is_blank())
      simulator_.reach("a cancelled receive had been written to");
    receive.buffer.reuse();
  }
  // It may have matched a message that was then taken back, or whose sender went.
  const auto explains = [&](const SentMessage& sent) {
    if (receive.has_failed_with(Errc::withdrawn)) return sent.withdrawn != never;
    return sent.is_bare && history_.is_failed_by_end(receive, sent.node);
  };
  if (receive.kind == Receive::Kind::of_claim) {
    history_.require_explained(receive, explains(*receive.found));
    return on_discarded(*receive.found);
  }
  const bool is_source_gone = receive.peer != anyone && receive.has_failed_with(Errc::closed) &&
                              history_.sides[receive.node][receive.peer].ended != never;
  history_.require_explained(
      receive, is_source_gone || std::ranges::any_of(arrivals_[receive.node], [&](const SentMessage* sent) {
                 return may_have_held(receive, *sent) && explains(*sent);
               }));
}

SentMessage& MessageModel::on_handled(NodeIndex node, const Message& message, std::span<const std::byte> header,
                                      const std::span<const std::byte>* payload) {
  SentMessage& sent = identify(node, message.size);
  simulator_.trace("  #", sent.number, " is handled");
  simulator_.require(sent.is_active && sent.tag == message.tag.value &&
                         message.source.name() == node_names[sent.node] &&
                         std::ranges::equal(header, detail::bytes_of(sent.number)),
                     "#", sent.number, " reached a wrong handler, or with a wrong header");
  take(sent);
  for (const SentMessage* other : arrivals_[node]) {
    if (!other->is_active || other->node != sent.node || other->tag != sent.tag || other == &sent) continue;
    const bool is_in_order =
        other->number < sent.number ? other->is_taken || may_be_gone_from(*other) != never : !other->is_taken;
    simulator_.require(is_in_order, "#", sent.number, " and #", other->number, " were handled out of order");
  }
  simulator_.reach(sent.is_bare ? Milestone{"a large active message"} : "an active message");
  if (payload != nullptr) deliver(sent, *payload);
  return sent;
}

void MessageModel::on_flushed(const Call& flush) const {
  for (const SentMessage& sent : sent_) {
    if (sent.node != flush.node || sent.peer != flush.peer || sent.number > flush.number) continue;
    simulator_.require(sent.arrived != never || sent.was_stopped(), "flush #", flush.number, " did not wait for #",
                       sent.number);
  }
}

// Matching.

/// Only an announced message can vanish: when it is withdrawn, refused by a close, or left without its payload.
Step MessageModel::may_be_gone_from(const SentMessage& sent) const {
  if (!sent.is_announced) return never;
  const Side& side = history_.sides[sent.peer][sent.node];
  return std::min({sent.withdrawn, side.closed, sent.is_bare ? side.ended : never});
}

/// A receive that has matched a message without its payload holds it for a while, and may then let go. It goes on to
/// find another only if that one was withdrawn.
bool MessageModel::may_have_held(const Receive& receive, const SentMessage& sent) const {
  const bool lands = receive.kind == Receive::Kind::into_buffer || receive.kind == Receive::Kind::allocating;
  const bool has_let_go = receive.found == nullptr || (receive.found != &sent && sent.withdrawn != never);
  return lands && has_let_go && sent.is_bare && receive.fits(sent) && sent.arrived <= receive.ended &&
         sent.withdrawn >= receive.posted && (sent.taker == nullptr || sent.taker->number > receive.number);
}

/// Each message that fits and came earlier was out of reach: an earlier receive had it, or it was gone.
void MessageModel::check_no_message_overtaken(const Receive& receive) const {
  const Step matched = std::max(receive.posted, receive.found != nullptr ? receive.found->arrived : 0);
  for (const SentMessage* sent : arrivals_[receive.node]) {
    // One that found nothing answers for what was there when it was posted.
    if (sent == receive.found || (receive.found == nullptr && sent->arrived >= receive.posted)) break;
    if (!receive.fits(*sent)) continue;
    if (receive.found == nullptr && may_have_held(receive, *sent)) return;
    if (sent->taker != nullptr ? sent->taker->number < receive.number : may_be_gone_from(*sent) <= receive.ended)
      continue;
    const bool was_held = std::ranges::any_of(receives_, [&](const Receive& other) {
      return other.number < receive.number && other.ended >= matched && may_have_held(other, *sent);
    });
    simulator_.require(was_held, "#", receive.number, " passed over message #", sent->number);
  }
}

/// Each earlier receive that fits and got nothing was over by then, or busy with a message that it let go.
void MessageModel::check_no_receive_overtaken(const Receive& receive) const {
  const Step matched = std::max(receive.posted, receive.found->arrived);
  for (const Receive& other : receives_) {
    if (&other == &receive) break;
    if (other.found != nullptr || other.ended <= matched || !other.fits(*receive.found)) continue;
    const bool was_busy = std::ranges::any_of(arrivals_[receive.node],
                                              [&](const SentMessage* sent) { return may_have_held(other, *sent); });
    simulator_.require(was_busy, "#", receive.number, " took message #", receive.found->number, " ahead of #",
                       other.number);
  }
}

void MessageModel::check_at_end() const {
  for (const Receive& receive : receives_) {
    if (receive.kind == Receive::Kind::of_claim) continue;
    check_no_message_overtaken(receive);
    if (receive.found != nullptr && receive.kind != Receive::Kind::probe) check_no_receive_overtaken(receive);
  }
  for (const SentMessage& sent : sent_) {
    if (sent.withdrawn != never && !sent.is_delivered) simulator_.reach("a send withdrawn");
    if (!sent.failure || !sent.is_delivered) continue;
    // A send that fails was not delivered, unless it says that it may have been. An empty buffer gets none of it.
    simulator_.require(sent.failure.is_outcome_unknown() || sent.is_cut_to_nothing, "#", sent.number,
                       " was delivered, though its send failed");
  }
}

// At rest.

void MessageModel::check_at_rest(bool is_drained) {
  for (SentMessage& sent : sent_) {
    if (sent.withdrawn != never && !sent.is_taken && !sent.is_discarded) on_discarded(sent);
  }
  for (const SentMessage& sent : sent_) {
    if (sent.was_stopped() && sent.end_time >= sent.stop_time + withdrawal_patience)
      simulator_.reach("a withdrawal unanswered");
    if (sent.arrived == never) {
      const bool is_starved = history_.is_starved(sent.node, sent.peer);
      if (!sent.has_ended()) simulator_.reach("out of message credit");
      simulator_.require(sent.has_ended() || (is_starved && !is_drained), "#", sent.number, " hangs before it is sent");
      simulator_.require(!sent.has_succeeded() || history_.is_broken(sent.node, sent.peer), "#", sent.number,
                         " was sent, and never came");
      continue;
    }
    const bool awaits_program = sent.is_announced && !sent.is_delivered && !sent.is_discarded && !is_drained;
    simulator_.require(sent.has_ended() || awaits_program, "#", sent.number, " hangs after it was sent");
    const bool is_there =
        !sent.is_taken && !history_.is_destroyed[sent.peer] && (!sent.has_ended() || may_be_gone_from(sent) == never);
    if (!is_there) continue;
    simulator_.require(!is_drained, "#", sent.number, " came, and cannot be received");
    for (const Receive& receive : receives_) {
      if (!receive.has_ended() && receive.fits(sent))
        simulator_.fail("#", receive.number, " hangs, though #", sent.number, " is there");
    }
  }
  for (const Receive& receive : receives_)
    simulator_.require(receive.has_ended() || receive.kind != Receive::Kind::of_claim, "#", receive.number, " hangs");
  check_credits();
}

void MessageModel::check_credits() const {
  for (NodeIndex receiver = 0; receiver < node_count; ++receiver) {
    std::array<std::uint64_t, node_count> messages{};
    std::array<std::uint64_t, node_count> bytes{};
    for (const SentMessage* sent : arrivals_[receiver]) {
      if (sent->is_taken || may_be_gone_from(*sent) != never || history_.is_destroyed[receiver]) continue;
      ++messages[sent->node];
      bytes[sent->node] += sent->is_bare ? 0 : sent->payload.size;
    }
    simulator_.require(std::ranges::max(messages) <= history_.message_credit[receiver] &&
                           std::ranges::max(bytes) <= history_.byte_credit[receiver],
                       node_names[receiver], " holds more than it gave credit for");
  }
}

}  // namespace weft::simulation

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

Letter& MessageModel::add_letter(NodeIndex sender, NodeIndex receiver, Arena& arena, std::size_t size) {
  Letter& letter = letters_.emplace_back();
  history_.begin(letter, sender, receiver);
  letter.payload = arena.source(letter.number, letter.number, size);
  by_size_[receiver][size] = &letter;
  return letter;
}

Receive& MessageModel::add_receive(NodeIndex node, NodeIndex source, Receive::Kind kind) {
  Receive& receive = receives_.emplace_back();
  history_.begin(receive, node, source);
  receive.kind = kind;
  return receive;
}

Letter& MessageModel::identify(NodeIndex receiver, std::uint64_t size) const {
  const auto found = by_size_[receiver].find(size);
  stage_.require(found != by_size_[receiver].end(), "nobody sent ", node_names[receiver], " ", size, " bytes");
  return *found->second;
}

std::size_t MessageModel::count_untaken(NodeIndex receiver) const {
  return static_cast<std::size_t>(std::ranges::count_if(letters_, [&](const Letter& letter) {
    return letter.peer == receiver && !letter.is_active && !letter.is_taken &&
           (letter.arrived != never || !letter.failure);
  }));
}

// As things happen.

Letter& MessageModel::on_arrival(NodeIndex sender, NodeIndex receiver, std::uint64_t size, bool is_announced,
                                 bool is_bare) {
  Letter& letter = identify(receiver, size);
  stage_.say("  #", letter.number, is_bare ? " is announced" : " arrives");
  stage_.require(letter.node == sender && letter.arrived == never, "#", letter.number,
                 " came twice, or by a wrong way");
  for (const Letter* other : arrivals_[receiver])
    stage_.require(other->node != sender || other->number < letter.number, "#", other->number, " overtook #",
                   letter.number);
  stage_.require(is_announced || !letter.was_stopped(), "#", letter.number, " was sent, though it was cancelled");
  letter.arrived = stage_.step();
  letter.place = arrivals_[receiver].size();
  letter.is_announced = is_announced;
  letter.is_bare = is_bare;
  arrivals_[receiver].push_back(&letter);
  ++history_.sides[receiver][sender].held;
  return letter;
}

void MessageModel::on_sent(const Letter& letter) {
  letter.payload.reuse();
  if (!letter.failure) {
    if (letter.is_synchronous) stage_.reach("a synchronous send");
    // A large active message is received once its payload is there, and its worker may go before the handler runs.
    if (letter.is_active && history_.is_destroyed[letter.peer]) return;
    stage_.require(letter.is_delivered || !(letter.is_synchronous || letter.is_announced), "#", letter.number,
                   " succeeded before it was received");
    return;
  }
  const bool is_refused = letter.has_failed_with(Errc::closed) && letter.is_announced &&
                          history_.sides[letter.peer][letter.node].closed != never;
  if (is_refused) stage_.reach("refused by a close");
  history_.require_excuse(letter, is_refused || (letter.has_failed_with(Errc::withdrawn) && letter.is_discarded));
}

void MessageModel::take(Letter& letter) {
  stage_.require(letter.arrived != never, "#", letter.number, " was received before it came");
  stage_.require(!std::exchange(letter.is_taken, true), "#", letter.number, " was received twice");
}

void MessageModel::deliver(Letter& letter, std::span<const std::byte> bytes) {
  stage_.require(
      bytes.empty() || std::memcmp(bytes.data(), pattern_bytes(letter.number, bytes.size()).data(), bytes.size()) == 0,
      "#", letter.number, " was delivered with wrong bytes");
  letter.is_delivered = true;
  --history_.sides[letter.peer][letter.node].held;
}

void MessageModel::on_discarded(Letter& letter) {
  letter.is_discarded = true;
  --history_.sides[letter.peer][letter.node].held;
}

void MessageModel::on_received(Receive& receive, const Message* message, std::span<const std::byte> payload) {
  using Kind = Receive::Kind;
  const bool is_truncated = receive.has_failed_with(Errc::truncated);
  if (message == nullptr && !is_truncated) return on_failed(receive);

  Letter& letter = identify(receive.node, is_truncated ? receive.failure.real_size() : message->size);
  stage_.say("  #", receive.number, " has found #", letter.number);
  stage_.require(receive.kind == Kind::of_claim ? receive.found == &letter : receive.fits(letter), "#", letter.number,
                 " does not fit #", receive.number);
  stage_.require(
      is_truncated || (message->tag.value == letter.tag && message->source.name() == node_names[letter.node]), "#",
      receive.number, " tells a wrong tag or source");
  receive.found = &letter;
  if (receive.kind == Kind::probe) {
    stage_.reach("a probe found a message");
    return stage_.require(letter.arrived != never && !letter.is_taken, "#", receive.number, " saw what is not there");
  }
  if (receive.kind == Kind::of_claim) {
    stage_.reach("a claim received");
  } else {
    take(letter);
    letter.taker = &receive;
    if (letter.arrived < receive.posted) stage_.reach("an unexpected message");
    if (receive.mask != Match::all_bits) stage_.reach("matched by a mask");
    if (receive.peer == anyone) stage_.reach("matched from any source");
  }
  if (receive.kind == Kind::claim) return;
  if (receive.kind == Kind::allocating) {
    stage_.require(payload.size() == letter.payload.size, "#", receive.number, " has a wrong size");
    return deliver(letter, payload);
  }

  const Plot& buffer = receive.buffer;
  const std::size_t filled = std::min(buffer.size, letter.payload.size);
  stage_.require(is_truncated == (filled < letter.payload.size), "#", receive.number, " is wrong about truncation");
  if (is_truncated) stage_.reach("truncated");
  deliver(letter, buffer.bytes().first(filled));
  stage_.require(Plot{buffer.arena, buffer.offset + filled, buffer.size - filled}.is_blank(), "#", receive.number,
                 " was written beyond its message");
  buffer.reuse();
}

void MessageModel::on_failed(Receive& receive) {
  if (receive.was_stopped()) stage_.reach("a receive cancelled");
  if (receive.buffer.arena != nullptr) {
    if (receive.was_stopped() && !receive.buffer.is_blank()) stage_.reach("a cancelled receive had been written to");
    receive.buffer.reuse();
  }
  // It may have matched a message that was then taken back, or whose sender went.
  const auto explains = [&](const Letter& letter) {
    if (receive.has_failed_with(Errc::withdrawn)) return letter.withdrawn != never;
    return letter.is_bare && history_.is_failed_by_end(receive, letter.node);
  };
  if (receive.kind == Receive::Kind::of_claim) {
    history_.require_excuse(receive, explains(*receive.found));
    return on_discarded(*receive.found);
  }
  const bool is_source_gone = receive.peer != anyone && receive.has_failed_with(Errc::closed) &&
                              history_.sides[receive.node][receive.peer].ended != never;
  history_.require_excuse(receive,
                          is_source_gone || std::ranges::any_of(arrivals_[receive.node], [&](const Letter* letter) {
                            return may_have_held(receive, *letter) && explains(*letter);
                          }));
}

Letter& MessageModel::on_handled(NodeIndex node, const Message& message, std::span<const std::byte> header,
                                 const std::span<const std::byte>* payload) {
  Letter& letter = identify(node, message.size);
  stage_.say("  #", letter.number, " is handled");
  stage_.require(letter.is_active && letter.tag == message.tag.value &&
                     message.source.name() == node_names[letter.node] &&
                     std::ranges::equal(header, detail::bytes_of(letter.number)),
                 "#", letter.number, " reached a wrong handler, or with a wrong header");
  take(letter);
  for (const Letter* other : arrivals_[node]) {
    if (!other->is_active || other->node != letter.node || other->tag != letter.tag || other == &letter) continue;
    const bool is_in_order =
        other->number < letter.number ? other->is_taken || may_be_gone_from(*other) != never : !other->is_taken;
    stage_.require(is_in_order, "#", letter.number, " and #", other->number, " were handled out of order");
  }
  stage_.reach(letter.is_bare ? Milestone{"a large active message"} : "an active message");
  if (payload != nullptr) deliver(letter, *payload);
  return letter;
}

void MessageModel::on_flushed(const Call& flush) const {
  for (const Letter& letter : letters_) {
    if (letter.node != flush.node || letter.peer != flush.peer || letter.number > flush.number) continue;
    stage_.require(letter.arrived != never || letter.was_stopped(), "flush #", flush.number, " did not wait for #",
                   letter.number);
  }
}

// Matching.

/// Only an announced message can vanish: when it is withdrawn, refused by a close, or left without its payload.
Step MessageModel::may_be_gone_from(const Letter& letter) const {
  if (!letter.is_announced) return never;
  const Side& side = history_.sides[letter.peer][letter.node];
  return std::min({letter.withdrawn, side.closed, letter.is_bare ? side.ended : never});
}

/// A receive that has matched a message without its payload holds it for a while, and may then let go. It goes on to
/// find another only if that one was withdrawn.
bool MessageModel::may_have_held(const Receive& receive, const Letter& letter) const {
  const bool lands = receive.kind == Receive::Kind::into_buffer || receive.kind == Receive::Kind::allocating;
  const bool has_let_go = receive.found == nullptr || (receive.found != &letter && letter.withdrawn != never);
  return lands && has_let_go && letter.is_bare && receive.fits(letter) && letter.arrived <= receive.ended &&
         letter.withdrawn >= receive.posted && (letter.taker == nullptr || letter.taker->number > receive.number);
}

/// Each message that fits and came earlier was out of reach: an earlier receive had it, or it was gone.
void MessageModel::check_no_message_overtaken(const Receive& receive) const {
  const Step matched = std::max(receive.posted, receive.found != nullptr ? receive.found->arrived : 0);
  for (const Letter* letter : arrivals_[receive.node]) {
    // One that found nothing answers for what was there when it was posted.
    if (letter == receive.found || (receive.found == nullptr && letter->arrived >= receive.posted)) break;
    if (!receive.fits(*letter)) continue;
    if (receive.found == nullptr && may_have_held(receive, *letter)) return;
    if (letter->taker != nullptr ? letter->taker->number < receive.number : may_be_gone_from(*letter) <= receive.ended)
      continue;
    const bool was_held = std::ranges::any_of(receives_, [&](const Receive& other) {
      return other.number < receive.number && other.ended >= matched && may_have_held(other, *letter);
    });
    stage_.require(was_held, "#", receive.number, " passed over message #", letter->number);
  }
}

/// Each earlier receive that fits and got nothing was over by then, or busy with a message that it let go.
void MessageModel::check_no_receive_overtaken(const Receive& receive) const {
  const Step matched = std::max(receive.posted, receive.found->arrived);
  for (const Receive& other : receives_) {
    if (&other == &receive) break;
    if (other.found != nullptr || other.ended <= matched || !other.fits(*receive.found)) continue;
    const bool was_busy = std::ranges::any_of(arrivals_[receive.node],
                                              [&](const Letter* letter) { return may_have_held(other, *letter); });
    stage_.require(was_busy, "#", receive.number, " took message #", receive.found->number, " ahead of #",
                   other.number);
  }
}

void MessageModel::check_at_end() const {
  for (const Receive& receive : receives_) {
    if (receive.kind == Receive::Kind::of_claim) continue;
    check_no_message_overtaken(receive);
    if (receive.found != nullptr && receive.kind != Receive::Kind::probe) check_no_receive_overtaken(receive);
  }
  for (const Letter& letter : letters_) {
    if (letter.withdrawn != never && !letter.is_delivered) stage_.reach("a send withdrawn");
    if (!letter.failure || !letter.is_delivered || history_.is_broken(letter.node, letter.peer)) continue;
    // A send that fails was not delivered, unless its receiver took too long to say so.
    stage_.require(letter.was_stopped() && letter.end_time >= letter.stop_time + withdrawal_patience, "#",
                   letter.number, " was delivered, though its send failed");
  }
}

// At rest.

void MessageModel::check_at_rest(bool is_drained) {
  for (Letter& letter : letters_) {
    if (letter.withdrawn != never && !letter.is_taken && !letter.is_discarded) on_discarded(letter);
  }
  for (const Letter& letter : letters_) {
    if (letter.was_stopped() && letter.end_time >= letter.stop_time + withdrawal_patience)
      stage_.reach("a withdrawal unanswered");
    if (letter.arrived == never) {
      const bool is_starved = history_.is_starved(letter.node, letter.peer);
      if (!letter.has_ended()) stage_.reach("out of message credit");
      stage_.require(letter.has_ended() || (is_starved && !is_drained), "#", letter.number, " hangs before it is sent");
      stage_.require(!letter.has_succeeded() || history_.is_broken(letter.node, letter.peer), "#", letter.number,
                     " was sent, and never came");
      continue;
    }
    const bool awaits_program = letter.is_announced && !letter.is_delivered && !letter.is_discarded && !is_drained;
    stage_.require(letter.has_ended() || awaits_program, "#", letter.number, " hangs after it was sent");
    const bool is_there = !letter.is_taken && !history_.is_destroyed[letter.peer] &&
                          (!letter.has_ended() || may_be_gone_from(letter) == never);
    if (!is_there) continue;
    stage_.require(!is_drained, "#", letter.number, " came, and cannot be received");
    for (const Receive& receive : receives_) {
      if (!receive.has_ended() && receive.fits(letter))
        stage_.fail("#", receive.number, " hangs, though #", letter.number, " is there");
    }
  }
  for (const Receive& receive : receives_)
    stage_.require(receive.has_ended() || receive.kind != Receive::Kind::of_claim, "#", receive.number, " hangs");
  check_credits();
}

void MessageModel::check_credits() const {
  for (NodeIndex receiver = 0; receiver < node_count; ++receiver) {
    std::array<std::uint64_t, node_count> messages{};
    std::array<std::uint64_t, node_count> bytes{};
    for (const Letter* letter : arrivals_[receiver]) {
      if (letter->is_taken || may_be_gone_from(*letter) != never || history_.is_destroyed[receiver]) continue;
      ++messages[letter->node];
      bytes[letter->node] += letter->is_bare ? 0 : letter->payload.size;
    }
    stage_.require(std::ranges::max(messages) <= history_.message_credit[receiver] &&
                       std::ranges::max(bytes) <= history_.byte_credit[receiver],
                   node_names[receiver], " holds more than it gave credit for");
  }
}

}  // namespace weft::simulation

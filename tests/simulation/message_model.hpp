// The reference model of messages: which one each receive may get, and what a send's outcome says about its message.
//
// It knows no protocol. It is told what the program posts and sees, and when a message or its withdrawal reaches a
// worker. No two messages to one worker have the same size, so the size tells which one a receive or a probe has found.
#pragma once

#include <weft/message.hpp>

#include <deque>

#include "simulation/arena.hpp"
#include "simulation/history.hpp"

namespace weft::simulation {

struct Receive;

/// A tagged or an active message, and its send. Its number is its pattern.
struct SentMessage : Call {
  std::uint64_t tag = 0;
  ArenaRange payload;
  bool is_active = false;
  bool is_synchronous = false;

  Step arrived = never;
  std::uint64_t place = 0;    ///< In the order of arrival.
  bool is_announced = false;  ///< Its sender waits for the receiver's word.
  bool is_bare = false;       ///< It came without its payload.
  Step withdrawn = never;

  const Receive* taker = nullptr;
  bool is_taken = false;      ///< By a receive, a claim or a handler.
  bool is_delivered = false;  ///< The program has its payload.
  bool is_cut_to_nothing = false;
  bool is_discarded = false;  ///< The program let go of its claim, or its sender took it back.
};

struct Receive : Call {
  enum class Kind : std::uint8_t { into_buffer, allocating, claim, probe, of_claim };

  [[nodiscard]] bool fits(const SentMessage& sent) const noexcept {
    return !sent.is_active && sent.peer == node && (peer == anyone || peer == sent.node) &&
           ((sent.tag ^ tag) & mask) == 0;
  }

  Kind kind = Kind::into_buffer;
  std::uint64_t tag = 0;
  std::uint64_t mask = 0;
  ArenaRange buffer;
  SentMessage* found = nullptr;
};

class MessageModel {
 public:
  explicit MessageModel(History& history) noexcept : history_(history), simulator_(history.simulator) {}

  /// The next size from `wanted` up that no message to `receiver` has.
  [[nodiscard]] std::size_t free_size(NodeIndex receiver, std::size_t wanted) const;
  SentMessage& add_message(NodeIndex sender, NodeIndex receiver, Arena& arena, std::size_t size);
  Receive& add_receive(NodeIndex node, NodeIndex source, Receive::Kind kind);

  SentMessage& on_arrival(NodeIndex sender, NodeIndex receiver, std::uint64_t size, bool is_announced, bool is_bare);
  void on_sent(const SentMessage& sent);
  /// `message` is null if the receive failed or the probe found nothing. `payload` is that of an allocating receive.
  void on_received(Receive& receive, const Message* message, std::span<const std::byte> payload = {});
  /// A handler has been called. One that gets only the header has a claim now, and no payload.
  SentMessage& on_handled(NodeIndex node, const Message& message, std::span<const std::byte> header,
                          const std::span<const std::byte>* payload);
  void on_discarded(SentMessage& sent);
  /// The messages that were sent before the flush have reached the peer's worker.
  void on_flushed(const Call& flush) const;

  /// When nothing moves any more. `is_drained`: the program has asked for everything that was sent.
  void check_at_rest(bool is_drained);
  /// Only the whole history shows who had matched what at each moment.
  void check_at_end() const;

  [[nodiscard]] std::size_t count_untaken(NodeIndex receiver) const;

 private:
  SentMessage& identify(NodeIndex receiver, std::uint64_t size) const;
  void take(SentMessage& sent);
  void deliver(SentMessage& sent, std::span<const std::byte> bytes);
  void on_failed(Receive& receive);
  [[nodiscard]] Step may_be_gone_from(const SentMessage& sent) const;
  [[nodiscard]] bool may_have_held(const Receive& receive, const SentMessage& sent) const;
  void check_no_message_overtaken(const Receive& receive) const;
  void check_no_receive_overtaken(const Receive& receive) const;
  void check_credits() const;

  History& history_;
  Simulator& simulator_;
  std::deque<SentMessage> sent_;
  std::deque<Receive> receives_;
  std::array<std::map<std::uint64_t, SentMessage*>, node_count> by_size_;
  std::array<std::vector<const SentMessage*>, node_count> arrivals_;
};

}  // namespace weft::simulation

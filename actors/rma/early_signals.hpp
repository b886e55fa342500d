// The target's side of signals that travel beside their put's data, so that a put with a signal takes one trip.
//
// The put's chunks name its tally, and the lane tells of each that has landed. The `EarlySignal` follows the put's last
// frame and names the bytes of all its chunks, and is raised once that many have landed. In any doubt it is declined
// instead, and its sender raises it in the ordinary way if the put succeeds after all.
//
// A sender that would write any bytes again first ends the tally, and waits for the answer to its signal. It ends the
// tally once more when the put has settled, since other chunks may have been counted in between.
//
// A lane with a card may leave chunks untold. Its sender knows when they have landed, and says so in the `TallyEnd`.
#pragma once

#include <map>

#include "actors/message/inbox.hpp"
#include "actors/rma/memory_server.hpp"

namespace weft::detail {

class EarlySignals : Immovable {
 public:
  EarlySignals(PeerServices& peer, Inbox& inbox, MemoryServer& server) noexcept
      : peer_(peer), inbox_(inbox), server_(server) {}

  ProtocolViolation on(const EarlySignal& frame, Bytes signal);
  ProtocolViolation on(const TallyEnd& frame);
  /// As in `LaneSink`.
  ProtocolViolation on_landed(std::uint32_t tally, std::uint64_t bytes);
  void end() noexcept { puts_.clear(); }

  [[nodiscard]] std::uint64_t raised() const noexcept { return raised_; }

 private:
  enum class State : std::uint8_t { awaited, held, answered };
  struct Put {
    State state = State::awaited;
    std::uint64_t landed = 0;
    EarlySignal frame;
    Block signal;
  };

  /// Null if there is no room for another.
  Put* find_or_add(std::uint32_t tally, std::size_t most_puts);
  Block let_go(Put& put) noexcept;
  ProtocolViolation raise_if_whole(Put& put);
  ProtocolViolation raise(const EarlySignal& frame, Bytes signal);
  void decline(const EarlySignal& frame) {
    peer_.outbox().send(Answer{.id = frame.id, .value = EarlySignal::declined});
  }

  PeerServices& peer_;
  Inbox& inbox_;
  MemoryServer& server_;
  std::map<std::uint32_t, Put, std::less<>, PoolAllocator<std::pair<const std::uint32_t, Put>>> puts_;
  std::uint64_t charge_ = 0;
  std::uint64_t raised_ = 0;
};

}  // namespace weft::detail

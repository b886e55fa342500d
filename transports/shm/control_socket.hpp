// Talks over an shm lane's Unix socket: doorbells, and the memory files that each end asks of or gives to the other.
#pragma once

#include <unordered_set>

#include "transports/api/environment.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/shm/peer_memory.hpp"

namespace weft::detail::shm {

struct ControlMessage {
  enum class Kind : std::uint64_t { doorbell, request, file, refusal, counter_bell, counter_moved };
  Kind kind;
  std::uint64_t file;
  Handle key;
};

class ControlSocket : Immovable {
 public:
  /// What came in since the last `take_events`.
  struct Events {
    bool has_answers = false;
    std::vector<Handle> refused_keys;
    std::vector<std::string> failures;
    ProtocolViolation violation = nullptr;
  };

  /// After `start`, `on_arrival` is called when there is something for `receive`.
  ControlSocket(const Environment& environment, const RingLink& link, PeerMemory& memory, Callback on_arrival);
  void start();

  /// Wakes the peer if it sleeps and has asked to be woken for this.
  void wake_peer(Side::WakeFor event) noexcept {
    // No fence: the peer's loop allows for a sender that misses the flag. Relaxed: the ring publishes the work.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if ((their_armed_.load(std::memory_order_relaxed) & event) != 0) [[unlikely]]
      ring_doorbell();
  }

  /// Wakes the peer's workers that sleep while they wait for a counter.
  [[gnu::noinline]] void ring_counter_bell();

  /// Asks for the file that holds the memory behind `key`, unless that has been done. False if the peer would not give
  /// it for this key.
  [[gnu::noinline]] bool ask_for(const KeyView& view, const Handle& key);
  /// Sends a region's file, unless the peer has it.
  void send_file(const RegionState& region);

  /// Handles what has arrived. False once the peer has died or closed its end.
  bool receive();
  Events take_events() { return std::exchange(events_, {}); }

 private:
  struct Outgoing {
    ControlMessage message;
    Fd descriptor;
  };

  [[gnu::cold, gnu::noinline]] void ring_doorbell() noexcept;
  void send(const ControlMessage& message, int descriptor = -1);
  bool try_send(const ControlMessage& message, int descriptor) const;
  void handle(const ControlMessage& message, Fd& descriptor);

  KeyTable& keys_;
  const RingLink& link_;
  PeerMemory& memory_;
  std::atomic<std::uint32_t>& their_armed_;
  Watch socket_watch_;
  Fd their_counter_bell_;
  std::vector<Outgoing> backlog_;
  std::unordered_set<std::uint64_t> given_;
  Events events_;
};

}  // namespace weft::detail::shm

// A transport: one kind of lane, such as shm or verbs. It describes itself for `weft info`, negotiates with its twin at
// the peer, and makes the lane. To add one, implement `Transport` and `Negotiation` in a folder of its own, and add a
// line to transports/connect/registry.cpp.
#pragma once

#include <coroutine>
#include <memory>
#include <optional>

#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"
#include "transports/tls/session.hpp"

namespace weft::detail {

/// What a transport sends to its twin in one step of the handshake. Nothing else looks inside.
class HandshakeSection {
 public:
  static constexpr std::size_t max_size = 32 * kib;

  HandshakeSection() = default;
  explicit HandshakeSection(Bytes bytes) : bytes_(bytes.begin(), bytes.end()) {}
  template <class Content>
  static HandshakeSection of(const Content& content) {
    static_assert(sizeof(Content) <= max_size);
    return HandshakeSection{bytes_of(content)};
  }

  [[nodiscard]] Bytes bytes() const noexcept { return bytes_; }
  /// Throws `Errc::protocol_error` if the section is too short. The fields are the peer's, and need checking.
  template <class Content>
  [[nodiscard]] Content as() const {
    Content content{};
    if (Bytes rest = bytes_; !take_front(rest, content))
      Error{Errc::protocol_error, "the peer's part of the handshake is cut short"}.raise();
    return content;
  }

 private:
  std::vector<std::byte> bytes_;
};

/// What the handshake has learned before any transport negotiates.
struct PeerInfo {
  ContextId context{};
  bool is_on_this_host = false;  ///< Also true if a side cannot tell which host it is on.
  bool has_gpu_driver = false;
  bool may_use_tcp = false;  ///< Whether both sides allow data on the connection's tcp lane.
  /// A key that only the two ends of this transport know. It never crosses the network.
  std::optional<SharedKey> key;
};

/// A slower way that a lane has to take, though the lane itself works.
struct Fallback {
  std::string reason;
  bool is_refusable = true;  ///< Whether WEFT_FALLBACK=error refuses the connection for it.
};

/// One side's part in setting up one lane. It does no I/O on the handshake's socket, and must not block.
///
///   connecting side                          listening side
///                                      <-    offer
///   answer                             ->
///                                      <-    confirm
///   complete                           ->
///                                            finish
///
/// To decline, throw from the constructor or from any step but `finish`. Both sides then learn the exception's message
/// as the reason, destroy their negotiations, and go on to the next transport.
class Negotiation : Immovable {
 public:
  virtual ~Negotiation() = default;

  virtual HandshakeSection offer() = 0;
  virtual HandshakeSection answer(const HandshakeSection& offer) = 0;
  virtual HandshakeSection confirm(const HandshakeSection& /*answer*/) { return {}; }
  virtual HandshakeSection complete(const HandshakeSection& /*confirmation*/) { return {}; }
  /// An exception from here ends the whole handshake.
  virtual void finish(const HandshakeSection& /*completion*/) {}

  [[nodiscard]] virtual std::vector<Fallback> fallbacks() const { return {}; }
  /// Called at most once, after the last step. `tcp` is null unless the transport's role is `over_tcp`.
  virtual std::unique_ptr<Lane> make_lane(std::unique_ptr<Lane> tcp) = 0;

 protected:
  Negotiation(const Environment& environment, const PeerInfo& peer) : environment_(environment), peer_(peer) {}
  const Environment environment_;
  const PeerInfo peer_;
};

/// A lane that has more to set up after `make_lane`. The handshake awaits it, and fails if it does.
class StartingLane : public Lane {
 public:
  [[nodiscard]] bool await_ready() const noexcept { return is_settled_; }
  void await_suspend(std::coroutine_handle<> handshake) noexcept { handshake_ = handshake; }
  void await_resume() const {
    if (failure_) failure_.raise();
  }

 protected:
  /// Ends the set-up, with an empty `failure` if the lane is ready. Only the first call counts.
  void settle(EventLoop& loop, Error failure) {
    if (std::exchange(is_settled_, true)) return;
    failure_ = std::move(failure);
    loop.defer(resume_);
  }

 private:
  void resume() {
    if (handshake_) std::exchange(handshake_, {}).resume();  // The handshake may destroy the lane.
  }

  bool is_settled_ = false;
  Error failure_;
  std::coroutine_handle<> handshake_;
  Deferred resume_{Callback::to<&StartingLane::resume>(this)};
};

/// A transport's entry in `weft info`.
struct TransportSurvey {
  bool is_usable = false;
  std::vector<std::string> details;  ///< A line that starts with "fix: " says what to do about the one before.
};

/// Each context has one of each. Its workers call the const functions, from their own threads.
class Transport : Immovable {
 public:
  /// A connection has exactly one lane that carries frames: that of the first transport in the registry that both
  /// sides agree on, or else the tcp lane.
  enum class Role : std::uint8_t {
    bootstrap,   ///< It is the lane on the handshake's own socket, and negotiates nothing. Only tcp is.
    standalone,  ///< Its lane carries frames and chunks, and the handshake's socket is closed.
    over_tcp,    ///< Its lane carries frames and chunks, and takes the tcp lane over, for set-up or as a fallback.
    gpu_only,    ///< Its lane moves GPU memory, beside the lane that carries the frames.
  };
  struct Traits {
    static constexpr std::size_t longest_name = 15;
    std::string_view name;  ///< As in WEFT_TRANSPORTS: lower case, with `_` between words.
    Role role = Role::standalone;
    bool is_host_local = false;   ///< Whether it reaches only peers on this host.
    std::string_view hardware{};  ///< What a side lacks if `why_unavailable` says so, such as "RDMA device".
  };

  virtual ~Transport() = default;

  /// Looks for the hardware. Called once, and only if WEFT_TRANSPORTS allows the transport.
  virtual void open(const Config& /*config*/) {}
  /// Why no peer can be reached this way and what to do about it, or empty.
  [[nodiscard]] virtual std::string why_unavailable() const { return {}; }
  [[nodiscard]] virtual TransportSurvey survey(const Config& config, const HintTable& hints) const = 0;

  /// What the lanes of one worker share, if anything. They find it in `Environment::transport_state`.
  [[nodiscard]] virtual std::shared_ptr<void> open_worker(EventLoop& /*loop*/) const { return nullptr; }
  /// Whether hardware may change a counter without waking the worker that waits for it.
  [[nodiscard]] virtual bool has_silent_atomics() const noexcept { return false; }
  [[nodiscard]] virtual std::unique_ptr<Negotiation> negotiate(const Environment& environment,
                                                               const PeerInfo& peer) const = 0;

  [[nodiscard]] bool carries_frames() const noexcept { return traits.role != Role::gpu_only; }
  const Traits traits;

 protected:
  explicit Transport(const Traits& own) noexcept : traits(own) {}
};

}  // namespace weft::detail

// Decides which lanes a connection gets, by running the `Negotiation` of each transport that may work. It takes and
// gives messages, and knows no socket and no transport by name.
//
// The connecting side leads. It asks for one transport after the other, in the registry's order, and passes over those
// that carry frames once one of them has been agreed. The steps of one transport are:
//
//   request ->,  <- offer,  answer ->,  <- confirmation,  completion ->
//
// In place of any of them a side may decline, which ends that transport's turn.
#pragma once

#include "transports/connect/handshake.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {

class TransportNegotiator {
 public:
  /// `is_direct` is as in `Welcome`.
  TransportNegotiator(const Environment& environment, const Introduction& peer, const TlsSession& session,
                      bool is_direct);

  /// On the connecting side: the message that starts the next transport's turn, or nothing if none is left.
  std::optional<WireMessage> next_request();
  /// Whether a turn has started, and this side has to wait for the peer's next step in it.
  [[nodiscard]] bool is_in_turn() const noexcept { return current_ != nullptr; }
  /// Takes a `TransportStep`, and gives the reply if there is one. Throws if the message is out of turn.
  std::optional<WireMessage> on_step(const WireMessage& message);

  /// After the last turn. Throws unless the two sides share a lane for frames that the settings accept.
  void check() const;
  /// Whether the connection needs the tcp lane, for its data or under another lane.
  [[nodiscard]] bool needs_tcp_lane() const noexcept;
  /// Whether a transport for peers on this host has steps left, in which it opens descriptors.
  [[nodiscard]] bool has_local_steps() const noexcept;
  /// The connection, with all lanes that do not need the tcp lane.
  Connection conclude(std::string name, const WireName& worker, Proof proof);
  /// If `needs_tcp_lane`: adds the lane for frames, which is the tcp lane on `first` or is made over it.
  void add_tcp_lane(Connection& connection, tcp::LaneSetup setup, SecuredSocket first);

 private:
  struct Candidate {
    enum class State : std::uint8_t {
      ruled_out,  // The introductions show that it cannot work.
      untried,
      awaits_offer,
      awaits_answer,
      awaits_confirmation,
      awaits_completion,
      declined,
      agreed,
    };
    const Transport* transport;
    void* worker_state;
    State state = State::untried;
    std::string reason;  // Why it is not agreed.
    std::unique_ptr<Negotiation> negotiation;

    [[nodiscard]] const Transport::Traits& traits() const noexcept { return transport->traits; }
  };
  using State = Candidate::State;

  [[nodiscard]] bool may_start(const Candidate& candidate) const noexcept;
  void start(Candidate& candidate);
  /// Runs this side's next step, and moves on to the state `then`, or declines if the step throws.
  WireMessage run_step(Candidate& candidate, State then, const std::function<HandshakeSection()>& step);
  void move_to(Candidate& candidate, State state, std::string reason = {});
  [[nodiscard]] std::vector<Fallback> fallbacks() const;
  [[nodiscard]] bool encrypts_tcp() const noexcept;
  [[nodiscard]] std::string describe_encryption() const;

  Environment environment_;
  Introduction introduction_;  // The peer's.
  const TlsSession& session_;
  bool is_direct_;
  PeerInfo peer_;
  std::vector<Candidate> candidates_;
  Candidate* current_ = nullptr;
  Candidate* tcp_ = nullptr;
  Candidate* frame_carrier_ = nullptr;  // The agreed transport that carries frames. Null while that is left to tcp.
};

}  // namespace weft::detail

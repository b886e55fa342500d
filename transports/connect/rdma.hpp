// The part of a handshake that settles whether there is a verbs lane, and on which ports.
#pragma once

#include "transports/verbs/support.hpp"

namespace weft::detail {

using Reason = WireText<320>;

/// Asks for the offer. In the `Choice`, it says what came of it.
struct VerbsStep {
  static constexpr std::uint16_t type = 8;
  WireText<640> failure;
  std::uint64_t is_chosen = 0;
  std::uint64_t has_card_atomics = 0;
};

struct VerbsOffer {
  static constexpr std::uint16_t type = 9;
  verbs::PortOffer ports;
  WireText<640> no_ports;  ///< Why there are none.
  std::uint32_t allows_fallback = 0;
  std::uint32_t has_card_atomics = 0;
};

/// For two sides that both have cards, and allow them.
class RdmaNegotiation {
 public:
  explicit RdmaNegotiation(const Environment& environment);

  // The listening side.
  [[nodiscard]] VerbsOffer offer() const;
  void hear(const VerbsStep& choice);
  // The connecting side.
  VerbsStep choose(const VerbsOffer& offer, bool is_same_host);

  /// Why there is no lane, or empty if there is.
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  std::unique_ptr<verbs::StartingLane> make_lane(std::unique_ptr<Lane> tcp, bool allows_tcp, bool peer_has_gpus);

 private:
  Environment environment_;
  verbs::LaneSetup setup_;
  bool allows_fallback_;
  std::string failure_;
};

}  // namespace weft::detail

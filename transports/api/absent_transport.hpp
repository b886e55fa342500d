// Stands for a transport that this build lacks, and says what to do about that.
#pragma once

#include "transports/api/transport.hpp"

namespace weft::detail {

class AbsentTransport final : public Transport {
 public:
  AbsentTransport(const Traits& its_traits, const char* reason, const char* fix) noexcept
      : Transport(its_traits), reason_(reason), fix_(fix) {}

  [[nodiscard]] std::string why_unavailable() const override { return reason_; }
  [[nodiscard]] TransportSurvey survey(const Config& /*config*/, const HintTable& /*hints*/) const override {
    return {false, {reason_, std::string{"fix: "} + fix_}};
  }
  [[nodiscard]] std::unique_ptr<Negotiation> negotiate(const Environment& /*environment*/,
                                                       const PeerInfo& /*peer*/) const override {
    return nullptr;
  }

 private:
  const char* reason_;
  const char* fix_;
};

}  // namespace weft::detail

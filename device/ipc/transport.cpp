// The cuda_ipc transport. Its lane has a link of its own, so it works beside any lane that carries the frames.
#include "device/api/backend.hpp"
#include "device/ipc/ipc_lane.hpp"
#include "device/ipc/monitor_page.hpp"
#include "transports/local/link_negotiation.hpp"

namespace weft::detail {
namespace {

class IpcNegotiation final : public local::LinkNegotiation {
 public:
  IpcNegotiation(const Environment& environment, const PeerInfo& peer)
      : LinkNegotiation(environment, peer, sizeof(cuda::SharedEnd::Both)) {}

  std::unique_ptr<Lane> make_lane(std::unique_ptr<Lane> /*tcp*/) override {
    return cuda::IpcLane::make(environment_, std::move(link()));
  }
};

class IpcTransport final : public Transport {
 public:
  IpcTransport() noexcept : Transport(ipc_traits) {}

  [[nodiscard]] std::string why_unavailable() const override { return std::string{cuda::why_no_driver()}; }
  [[nodiscard]] TransportSurvey survey(const Config& /*config*/, const HintTable& /*hints*/) const override {
    return cuda::survey_gpus();
  }
  [[nodiscard]] std::unique_ptr<Negotiation> negotiate(const Environment& environment,
                                                       const PeerInfo& peer) const override {
    return std::make_unique<IpcNegotiation>(environment, peer);
  }
};

}  // namespace

std::unique_ptr<Transport> make_ipc_transport() { return std::make_unique<IpcTransport>(); }

}  // namespace weft::detail

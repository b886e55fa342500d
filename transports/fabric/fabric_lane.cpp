// The fabric lane: its rails, each of which is one path, and its routes.
#include "transports/fabric/fabric_lane.hpp"

#include "engine/support/text.hpp"
#include "transports/api/striped_routes.hpp"
#include "transports/fabric/rail.hpp"
#include "transports/failover/failover_lane.hpp"

namespace weft::detail::fabric {
namespace {

/// A rail copies each packet into a buffer of its port, which may be gone when the packet has to be sent again.
class HeapPackets final : public failover::PacketPool {
 public:
  failover::Packet& allocate() override {
    Whole* packet = spares_ != 0 ? spare_[--spares_].release() : new Whole;
    packet->data = packet->bytes.data();
    return *packet;
  }
  void release(failover::Packet& packet) noexcept override {
    std::unique_ptr<Whole> whole{static_cast<Whole*>(&packet)};
    whole->unlink();
    if (spares_ != spare_.size()) spare_[spares_++] = std::move(whole);
  }

 private:
  struct Whole : failover::Packet, Pooled {
    alignas(8) std::array<std::byte, failover::max_packet> bytes;
  };

  std::array<std::unique_ptr<Whole>, 2> spare_;  // Enough for requests and answers, without the pool's lock.
  std::size_t spares_ = 0;
};

// The costs are estimates, for a card of 100 Gb/s and for a provider in software. Only where their lines cross matters.
constexpr double one_way_ns = 8000;
constexpr Cost cost_in_frames{500, 0.3, 10};
constexpr Cost cost_on_card{2 * one_way_ns, 0.08, 300}, cost_in_software{one_way_ns, 0.1, 2000};

class FabricLane final : public failover::PrimaryLane, RailOwner {
 public:
  FabricLane(const Environment& its_environment, const LaneSetup& setup, ControlChannel& its_control,
             failover::PacketPool& pool)
      : RailOwner(its_environment, its_control, pool), has_gpus_(setup.has_gpus), peer_has_gpus_(setup.peer_has_gpus) {
    capabilities_.name = "fabric";
    capabilities_.latency_ns = one_way_ns;
    capabilities_.frame_route = "fabric frames";
    capabilities_.frame_cost = cost_in_frames;
    capabilities_.max_frame = failover::max_record;
    capabilities_.max_eager = 12 * kib;
    capabilities_.packed_frame = 16 * kib;
    capabilities_.has_direct_send = true;
    if (const std::string& provider = setup.devices.front().provider; provider == "efa" || provider == "cxi")
      capabilities_.least_bare_window = worth_registering;
    capabilities_.max_segments = 1024;
    capabilities_.long_list_segments = 64;
    capabilities_.max_chunk = 4 * mib;
    capabilities_.path_depth = 64;
    capabilities_.path_window = 4 * mib;
    capabilities_.remarks = {concat("libfabric's provider is ", setup.devices.front().provider)};
    for (const Device& device : setup.devices) {
      const auto index = static_cast<unsigned>(rails_.size());
      rails_.push_back(std::make_unique<Rail>(static_cast<RailOwner&>(*this), index, device));
      capabilities_.paths.push_back({.name = concat("endpoint ", index + 1),
                                     .rail = device.name,
                                     .min_chunk = environment.config.min_chunk.value_or(128 * kib),
                                     .rail_index = index,
                                     .put_ranks = 1});
    }
  }

  void start(LaneSink& its_sink) override {
    sink = &its_sink;
    for (const auto& rail : rails_) rail->restart();
  }

  void post(Chunk& chunk) override { rails_[chunk.path]->mover.post(chunk); }
  bool abandon(Chunk& chunk) override { return Mover::abandon(chunk); }
  void announce(const Handle& window) override {
    if (link_ != nullptr) link_->mover.lend(window, ControlType::offer);
  }
  [[nodiscard]] bool moves_chunks_alone() const noexcept override {
    return link_ != nullptr && std::ranges::all_of(rails_, [](const auto& rail) {
             return !rail->is_serving() ||
                    (rail->is_ready() && rail->station()->port().is_card() && !rail->mover.awaits_keys());
           });
  }
  [[nodiscard]] RdmaMetrics rdma_metrics() const noexcept override { return metrics; }

  void close() override {
    if (std::exchange(is_closing_, true)) return;
    for (const auto& rail : rails_) rail->mover.close(Callback::to<&FabricLane::on_mover_closed>(this));
  }

  [[nodiscard]] Rails rails() const noexcept override {
    if (std::ranges::any_of(rails_, &Rail::is_serving)) return Rails::up;
    return std::ranges::any_of(rails_, &std::string::empty, &Rail::failure) ? Rails::connecting : Rails::down;
  }
  [[nodiscard]] std::string why_never_up() const override {
    return concat("the fabric does not reach the peer (", failures(),
                  "). EFA needs one subnet and a security group that admits itself, and Slingshot one VNI");
  }
  [[nodiscard]] std::string why_down() const override { return concat("no fabric rail is left (", failures(), ")"); }

  ProtocolViolation on_control(std::uint32_t type, Bytes body) override {
    Envelope envelope;
    if (!take_front(body, envelope) || envelope.rail >= rails_.size()) return failover::malformed_packet;
    return rails_[envelope.rail]->on_control(static_cast<ControlType>(type), envelope.epoch, body);
  }
  void hold_back(bool is_on) override {
    if (std::exchange(is_holding_back, is_on) == is_on) return;
    for (const auto& rail : rails_) rail->answer_if_due();
  }
  void probe_rails() override {
    for (const auto& rail : rails_) rail->probe();
  }
  void drain() override {
    for (const auto& rail : rails_) {
      if (rail->station() != nullptr) rail->station()->drain();
    }
  }

 private:
  [[nodiscard]] std::string failures() const {
    std::string all;
    for (const auto& rail : rails_)
      all += concat(all.empty() ? "" : "; ", rail->device.name, ": ",
                    rail->failure().empty() ? "no answer" : rail->failure());
    return all;
  }

  void on_rail_changed() override {
    if (link_ == nullptr || !link_->is_ready()) {
      const auto ready = std::ranges::find_if(rails_, &Rail::is_ready);
      link_ = ready != rails_.end() ? ready->get() : nullptr;
      control.set_link(link_);
    }
    describe();
    has_changed_ = true;
    loop().defer(report_change_);
  }
  void report_change() override {
    if (std::exchange(has_changed_, false)) sink->on_change();
  }

  void describe() {
    for (std::size_t index = 0; index < rails_.size(); ++index) {
      capabilities_.paths[index].is_up = rails_[index]->is_serving();
      if (rails_[index]->is_ready()) is_card_ = rails_[index]->station()->port().is_card();
    }
    const std::vector<Route> on_host =
        striped_routes("fabric", is_card_ ? cost_on_card : cost_in_software, 0, capabilities_.paths);
    capabilities_.routes = on_host;
    const auto add = [&](KindSet local, KindSet remote) {
      for (Route route : on_host) {
        route.method = with_gpu;
        route.local = local;
        route.remote = remote;
        capabilities_.routes.push_back(std::move(route));
      }
    };
    if (has_gpus_) add(gpu_memory, host_memory);
    if (peer_has_gpus_) add(host_memory, gpu_memory);
    if (has_gpus_ && peer_has_gpus_) add(gpu_memory, gpu_memory);
  }

  void fail(const Error& cause) override {
    if (is_closing_) return;
    close();
    sink->on_lost(cause);
  }

  void on_mover_closed() {
    if (++closed_movers_ == rails_.size()) sink->on_closed();
  }

  [[nodiscard]] EventLoop& loop() const noexcept { return environment.loop; }

  const bool has_gpus_;
  const bool peer_has_gpus_;
  std::vector<std::unique_ptr<Rail>> rails_;
  Rail* link_ = nullptr;
  bool is_card_ = false;
  bool has_changed_ = false;
  bool is_closing_ = false;
  std::size_t closed_movers_ = 0;
  Deferred report_change_{Callback::to<&FabricLane::report_change>(this)};
};

}  // namespace

std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup) {
  const auto packets = std::make_shared<HeapPackets>();
  const auto make_primary = [&](ControlChannel& control) {
    return std::make_unique<FabricLane>(environment, setup, control, *packets);
  };
  return failover::make_lane(environment, {.backup = std::move(tcp),
                                           .make_primary = make_primary,
                                           .packets = packets,
                                           .is_connecting_side = setup.is_connecting_side,
                                           .fallback_ban = setup.fallback_ban});
}

}  // namespace weft::detail::fabric

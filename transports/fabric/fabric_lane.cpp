// The fabric lane: its rails, each of which is one path and is dialled when a transfer first wants it, and its routes.
#include "transports/fabric/fabric_lane.hpp"

#include <bit>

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
    packet->data = packet->bytes.data() + sizeof(MessageHead);
    return *packet;
  }
  void release(failover::Packet& packet) noexcept override {
    std::unique_ptr<Whole> whole{static_cast<Whole*>(&packet)};
    whole->unlink();
    if (spares_ != spare_.size()) spare_[spares_++] = std::move(whole);
  }

 private:
  struct Whole : failover::Packet, Pooled {
    alignas(8) std::array<std::byte, max_message> bytes;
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
      : RailOwner(its_environment, its_control, pool, setup.plan),
        devices_(setup.devices),
        has_gpus_(setup.has_gpus),
        peer_has_gpus_(setup.peer_has_gpus) {
    capabilities_.name = "fabric";
    capabilities_.latency_ns = one_way_ns;
    capabilities_.frame_route = "fabric frames";
    capabilities_.frame_cost = cost_in_frames;
    capabilities_.max_frame = failover::max_record;
    capabilities_.max_eager = 12 * kib;
    capabilities_.packed_frame = 16 * kib;
    capabilities_.has_direct_send = true;
    capabilities_.has_tallies = capabilities_.counts_chunks = true;
    capabilities_.chooses_rails = plan.mine.count > 1 || plan.theirs.count > 1;
    if (drives_cards(devices_.front().provider)) capabilities_.least_bare_window = worth_registering;
    capabilities_.max_segments = 1024;
    capabilities_.long_list_segments = 64;
    capabilities_.max_chunk = 4 * mib;
    capabilities_.path_depth = 64;
    capabilities_.path_window = 4 * mib;
    capabilities_.remarks = {concat("libfabric's provider is ", setup.devices.front().provider)};
  }

  void start(LaneSink& its_sink) override {
    sink = &its_sink;
    choice_for(plan.mine.home, plan.theirs.home);
  }

  [[nodiscard]] RailSet rails_for(const Chunk& whole) override {
    const Choice choice = choice_for(sites.of_local(whole), sites.of_remote(whole.key));
    if ((choice.rails & up_) != 0) return choice.rails & up_;
    // Dialling needs the peer's worker, so other rails stand in. A GPU waits, as other cards may not reach it.
    return choice.rails != 0 && whole.location.is_gpu() ? 0 : up_;
  }

  void post(Chunk& chunk) override { rails_[chunk.path]->mover.post(chunk); }
  bool abandon(Chunk& chunk) override { return Mover::abandon(chunk); }
  void announce(const Handle& window) override {
    if (link_ == nullptr) return;
    if (plan.mine.count == 1) return link_->mover.offer(window, true);
    Site site;
    if (const KeyTable::Pin pin{environment.domain.keys, window, Access::none, KeyTable::Reach::gpu_too}; pin)
      site = sites.of_local(*pin);
    // The peer's buffer is taken to lie where the last of its keys did.
    const RailSet near = choice_for(site, sites.of_remote({})).rails;
    for (std::size_t index = 0; index < rails_.size(); ++index) {
      if ((near & rail_bit(index)) != 0 && rails_[index]->is_ready()) return rails_[index]->mover.offer(window, true);
    }
    link_->mover.offer(window, false);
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
    if (!take_front(body, envelope)) return failover::malformed_packet;
    const RailEnds ends{envelope.ends.remote, envelope.ends.local};
    const std::size_t index = index_of(ends);
    if (index == rails_.size()) {
      if (is_closing_) return nullptr;
      if (static_cast<ControlType>(type) != ControlType::greeting || ends.local >= plan.mine.count ||
          ends.remote >= plan.theirs.count || rails_.size() - dialled_ == most_rails)
        return failover::malformed_packet;
      add_rail(ends);
    }
    return rails_[index]->on_control(static_cast<ControlType>(type), envelope.epoch, body);
  }
  void hold_back(bool is_on) override {
    if (std::exchange(is_holding_back, is_on) == is_on) return;
    for (const auto& rail : rails_) rail->answer_if_due();
  }
  void probe_rails() override {
    for (const auto& rail : rails_) rail->probe();
  }
  void drain() override {
    // NOLINTNEXTLINE(modernize-loop-convert): it may grow.
    for (std::size_t index = 0; index < rails_.size(); ++index) {
      if (rails_[index]->station() != nullptr) rails_[index]->station()->drain();
    }
  }

 private:
  struct Choice {
    Site here;
    Site there;
    RailSet rails;
  };
  /// More pairs of sites than any two machines have. A peer may name any.
  static constexpr std::size_t most_choices = 256;

  [[nodiscard]] std::size_t index_of(RailEnds ends) const noexcept {
    return static_cast<std::size_t>(std::ranges::find(rails_, ends, &Rail::ends) - rails_.begin());
  }

  void add_rail(RailEnds ends) {
    const auto index = static_cast<unsigned>(rails_.size());
    rails_.reserve(index + 1);
    auto rail = std::make_unique<Rail>(static_cast<RailOwner&>(*this), ends, devices_[ends.local]);
    capabilities_.paths.push_back({.name = concat("endpoint ", index + 1),
                                   .rail = rail->device.name,
                                   .min_chunk = environment.config.min_chunk.value_or(128 * kib),
                                   .rail_index = index,
                                   .put_ranks = 1});
    rails_.push_back(std::move(rail));
    rails_.back()->restart();
  }

  /// The rails that suit two sites, for as long as none comes or goes. It dials those that are new.
  Choice choice_for(Site here, Site there) {
    for (const Choice& known : choices_) {
      if (known.here == here && known.there == there) return known;
    }
    std::vector<RailEnds> failed, working;
    for (const auto& rail : rails_) {
      const bool has_failed = rail->is_serving() ? rail->is_late() : !rail->failure().empty();
      if (has_failed || rail->is_serving()) (has_failed ? failed : working).push_back(rail->ends);
    }
    Choice choice{here, there, 0};
    for (const RailEnds ends : plan.choose(here, there, failed, working)) {
      const std::size_t index = index_of(ends);
      if (index == rails_.size()) {
        if (dialled_ == most_rails || is_closing_) continue;
        add_rail(ends);
        ++dialled_;
      }
      choice.rails |= rail_bit(index);
    }
    widest_ = std::max(widest_, std::popcount(choice.rails));
    if (choices_.size() == most_choices) choices_.clear();
    return choices_.emplace_back(choice);
  }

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
    choices_.clear();
    choice_for(plan.mine.home, plan.theirs.home);  // Which dials a spare for one that is lost.
    describe();
    has_changed_ = true;
    loop().defer(report_change_);
  }
  void report_change() override {
    if (!std::exchange(has_changed_, false)) return;
    sink->on_change();
    for (std::size_t index = 0; index < rails_.size(); ++index) {
      if (rails_[index]->is_late() && (up_ & rail_bit(index)) == 0) rails_[index]->mover.on_down();
    }
  }

  void describe() {
    up_ = 0;
    std::vector<Path> counted;  // No transfer takes more rails than these.
    for (std::size_t index = 0; index < rails_.size(); ++index) {
      const Rail& rail = *rails_[index];
      Path& path = capabilities_.paths[index];
      // Chunks wait for a rail that is late only while there is no other.
      const bool is_left = rail.is_serving() && rail.is_late() && link_ != nullptr;
      path.is_up = rail.is_serving() && !is_left;
      if (path.is_up) up_ |= rail_bit(index);
      if (path.is_up && std::ssize(counted) < widest_) counted.push_back(path);
      if (rail.is_ready()) is_card_ = rail.station()->port().is_card();
    }
    const std::vector<Route> on_host = striped_routes("fabric", is_card_ ? cost_on_card : cost_in_software, 0, counted);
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

  const std::vector<Device> devices_;
  const bool has_gpus_;
  const bool peer_has_gpus_;
  std::vector<std::unique_ptr<Rail>> rails_;
  unsigned dialled_ = 0;  // By this side.
  RailSet up_ = 0;
  std::vector<Choice> choices_;
  int widest_ = 1;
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
                                           .is_connecting_side = setup.plan.is_connecting_side,
                                           .fallback_ban = setup.fallback_ban});
}

}  // namespace weft::detail::fabric

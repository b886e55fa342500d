// Fuzzes what a verbs peer sends, without a card: packets and their records, rkey replies, new rails, and offers of
// ports.
#include <weft/settings.hpp>

#include "fuzz/target.hpp"
#include "transports/failover/failover_lane.hpp"
#include "transports/failover/packets.hpp"
#include "transports/scripted_lanes.hpp"
#include "transports/verbs/rails.hpp"
#include "transports/verbs/rkey_cache.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;
using namespace detail::verbs;
using failover::RecordHead;
using failover::RecordType;

/// A step's first byte.
enum class Step : std::uint8_t { on_backup, on_rail, rails_change, backup_lost, rkey_reply, open, offer, count };

const Config& default_config() {
  static const Config config = resolve_config(Settings{});
  return config;
}

/// One side of a connection, whose failover lane has scripted members.
class Side final : LaneSink {
 public:
  explicit Side(bool is_connecting) {
    auto backup = std::make_unique<failover::ScriptedBackup>(loop_);
    backup_ = backup.get();
    const auto make_primary = [&](ControlChannel& control) {
      auto primary = std::make_unique<failover::ScriptedPrimary>(loop_, control, *pool_);
      primary_ = primary.get();
      return primary;
    };
    lane_ = failover::make_lane({loop_, *domain, default_config(), hints_},
                                {std::move(backup), make_primary, pool_, is_connecting, {}});
    rkeys_.emplace(primary_->control);
  }
  ~Side() {
    lane_.reset();
    require(pool_->in_use == 0, "every packet is given back");
  }

  /// False once the connection has ended.
  bool take(Step step, Bytes body) {
    const std::vector<std::byte> copy{body.begin(), body.end()};  // So that a step past its end is seen.
    if (step == Step::on_backup && !backup_->is_closing) backup_->sink->on_frame(copy);
    if (step == Step::on_rail) primary_->sink->on_frame(copy);
    if (step == Step::rails_change) primary_->use_link(copy.empty() ? primary_->links.data() : nullptr);
    if (step == Step::backup_lost && !backup_->is_closing) backup_->lose(copy.empty());
    if (step == Step::rkey_reply) take_rkeys(copy);
    while (loop_.turn()) continue;
    if (!has_started_ && lane_->await_ready()) {
      if (!attempt([&] { lane_->await_resume(); })) return false;
      has_started_ = true;
      lane_->start(*this);
      while (loop_.turn()) continue;
    }
    return !is_lost_;
  }

 private:
  void take_rkeys(Bytes body) {
    const Ref<const RemoteMemory> reply = rkeys_->on_reply(body);
    if (!reply) return;
    require((rkeys_->find(reply->handle) == reply.get()) == (reply->refusal == Refusal::none),
            "only a good key is cached");
    require(reply->check(Access::none, reply->size, 1) != Refusal::none, "no byte beyond a key's size is open");
    for (const RkeyRange& each : reply->rkey_ranges) {
      if (each.qp.rail >= most_rails) continue;
      for (const std::uint64_t offset : {std::uint64_t{0}, each.end - 1, each.end}) {
        const RkeyRange* found = reply->range(each.qp, offset);
        require(found == nullptr || (found->end > offset && found->qp.rail == each.qp.rail), "a range holds its byte");
      }
    }
    if (reply->gpu != 0) rkeys_->invalidate(*reply);
  }

  bool on_frame(Bytes frame) override {
    require(!is_lost_ && text_of(frame).size() <= max_record, "frames fit a packet, and none follows the loss");
    return true;
  }
  void on_lost(const Error& /*cause*/) override { require(!std::exchange(is_lost_, true), "a peer is lost once"); }
  void on_room() override {}
  void on_sent(std::uint64_t /*mark*/) override {}
  void on_chunk(Chunk& /*chunk*/, ChunkStatus /*status*/) override {}
  void on_change() override {}
  void on_path_lost(const std::string& /*reason*/) override {}
  void on_fallback(const std::string& /*reason*/) override {}
  void on_closed() override {}

  static inline const std::shared_ptr<Domain> domain = std::make_shared<Domain>();
  EventLoop loop_;
  HintTable hints_;
  std::shared_ptr<failover::CountingPool> pool_ = std::make_shared<failover::CountingPool>();
  failover::ScriptedBackup* backup_ = nullptr;
  failover::ScriptedPrimary* primary_ = nullptr;
  std::unique_ptr<StartingLane> lane_;
  std::optional<RkeyCache> rkeys_;
  bool has_started_ = false;
  bool is_lost_ = false;
};

PortAddress roce_port(std::uint8_t host) {
  return {.name = {"rxe0:1"},
          .gid = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, host},
          .fabric = Fabric::roce_v2,
          .mtu = 5,
          .subnet_bits = 120};
}

void try_open(Bytes body) {
  RailAdded added;
  if (take_front(body, added) && added.is_well_formed(2))
    require(added.pair < 2 && added.read_paths <= RailAdded::most_paths,
            "a rail is one that there is, within the limit");
  if (PortChanged changed; take_front(body, changed))
    require(address_text(changed.address).find('\x1b') == std::string::npos, "a port's name is safe to print");
}

void try_offer(Bytes body) {
  PortOffer offer;
  copy_bytes(&offer, body.data(), std::min(body.size(), sizeof offer));
  std::array<PortDescription, 2> ports;
  ports[0].address = roce_port(1);
  ports[1].address = roce_port(2);
  for (const bool is_connecting : {false, true}) {
    const RailMap map{offer_of(ports, default_config(), {}), offer, is_connecting, false};
    const RailRanking ranking = map.rank({}, offer.home);
    require(map.rails().empty() != map.no_rail().empty(), "there is a rail, or a reason");
    require(ranking.order.size() == map.rails().size() && (ranking.used > 0 || ranking.order.empty()),
            "every rail is ranked, and one is used");
    for (const PortPair& rail : map.rails())
      require(rail.local < ports.size() && rail.remote < PortOffer::max_ports, "a rail joins ports that there are");
  }
}

template <class... Parts>
std::string seed_step(Step step, const Parts&... parts) {
  return text_of(bytes_of(step)) + (text_of(bytes_of(parts)) + ... + std::string{step_mark});
}

std::string seed_packet(Step step, std::uint64_t number, RecordType type) {
  return seed_step(step, number, RecordHead{type, 8}, number);
}

}  // namespace

void try_input(Bytes input) {
  for (const bool is_connecting : {false, true}) {
    Side side{is_connecting};
    for (Bytes body : steps_in(input, 64)) {
      std::uint8_t first = 0;
      if (!take_front(body, first)) continue;
      const auto step = static_cast<Step>(first % static_cast<unsigned>(Step::count));
      if (step == Step::open) try_open(body);
      if (step == Step::offer) try_offer(body);
      if (!side.take(step, body)) break;
    }
  }
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const RecordType first : {RecordType::ready, RecordType::accepted}) {
    const std::string set_up = seed_step(Step::rails_change) + seed_packet(Step::on_backup, 0, first);
    for (const RecordType next :
         {RecordType::frame, RecordType::backup_lost, RecordType::goodbye, RecordType::first_control})
      all.push_back(set_up + seed_packet(Step::on_rail, 2, RecordType::frame) + seed_packet(Step::on_rail, 1, next) +
                    seed_step(Step::backup_lost));
  }
  const RkeyReply head{.handle = {1, 1, 1}, .size = 64, .rails = 2, .ranges = 2, .access = Access::read, .gpu = 1};
  const std::string reply =
      seed_step(Step::rkey_reply, head, RkeyRange{.end = 64, .qp = {0, 1, 1}}, RkeyRange{.end = 64, .qp = {1, 0, 0}});
  all.push_back(reply + reply + reply);
  all.push_back(seed_step(Step::open, RailAdded{.put_paths = 2, .read_paths = 4}, PortChanged{0, roce_port(3)}));
  all.push_back(seed_step(Step::offer, PortOffer{.ports = {roce_port(3), roce_port(4)}, .count = 2}));
  return all;
}

}  // namespace weft::fuzz

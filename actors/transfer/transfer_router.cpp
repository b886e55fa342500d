// Choosing a transfer's route, and keeping the reasons for fallbacks.
#include "actors/transfer/transfer_router.hpp"

#include "engine/observe/log.hpp"

namespace weft::detail {
namespace {

/// The transfers of one operation overlap, so a route's fixed cost, which is mostly latency, is paid once for all.
std::uint64_t count_alike(const Transfer::Plan& plan) noexcept {
  constexpr std::uint64_t least_overlapping = 32 * kib;
  return plan.bytes >= least_overlapping && plan.operation_bytes > plan.bytes ? plan.operation_bytes / plan.bytes : 1;
}

double cost_of(const RouteChoice& choice, const Transfer::Plan& plan) noexcept {
  const std::uint64_t alike = count_alike(plan);
  return choice.route.cost.at(static_cast<double>(alike * plan.bytes),
                              static_cast<double>(alike * plan.segments.size()));
}

}  // namespace

void TransferRouter::update_routes() {
  std::vector<const Capabilities*> lanes;
  lanes.reserve(stripers_.size());
  for (const auto& striper : stripers_) lanes.push_back(&striper->lane().capabilities());
  selector_ = RouteSelector{lanes, peer_.config};
  trials_.forget_verdicts();
  peer_.metrics().name_routes(*lanes.front());
}

MetricsRow& TransferRouter::row_for_peers_route(OperationKind kind, Protocol protocol, RouteId route) const {
  PeerMetrics& metrics = peer_.metrics();
  const std::string& frames = metrics.frame_route();
  if (MetricsRow* known = route != 0 ? metrics.find(kind, protocol, route) : nullptr) return *known;
  if (route == 0 || route == route_id(frames)) return metrics.of(kind, protocol, frames);
  // Names come from this side's own lanes, so that a peer cannot make up rows without end.
  for (const auto& striper : stripers_) {
    for (const Route& own : striper->lane().capabilities().routes) {
      if (route_id(own.name) == route) return metrics.of(kind, protocol, own.name);
    }
  }
  return metrics.of(kind, protocol, frames.substr(0, frames.find(' ')) + " by the peer");
}

const RouteChoice& TransferRouter::choose(const Transfer::Plan& plan, RouteSelector::Limit limit) const {
  const auto conditional = selector_.conditional_choices(plan.direction, plan.local.kind, plan.remote.kind, limit);
  if (!conditional.empty() && !plan.spares_kernels) {
    Chunk whole;
    plan.describe(whole);
    whole.range = {plan.segments.data(), 0, plan.bytes, plan.segments.size()};
    for (const RouteChoice& choice : conditional) {
      if (striper(choice.lane).lane().suits(whole, plan.operation_bytes)) return choice;
    }
  }
  const RouteChoice& choice = cheapest(plan, limit);
  if (!choice.route.may_be_left()) return choice;
  const RouteChoice& frames = cheapest(plan, RouteSelector::Limit::to_frames);
  const std::uint64_t under_way = packer_.bytes_under_way() + striper(choice.lane).bytes_under_way();
  const bool is_crowded = under_way + count_alike(plan) * plan.bytes > choice.route.most_under_way;
  return is_crowded || cost_of(frames, plan) < cost_of(choice, plan) ? frames : choice;
}

const RouteChoice& TransferRouter::cheapest(const Transfer::Plan& plan, RouteSelector::Limit limit) const noexcept {
  const std::uint64_t alike = count_alike(plan);
  return selector_.choose(plan.direction, plan.local.kind, plan.remote.kind, alike * plan.bytes,
                          alike * plan.segments.size(), limit);
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): `usual` is a row of the selector's table.
const RouteChoice& TransferRouter::choose_by_trial(const Transfer::Plan& plan, Protocol protocol,
                                                   const RouteChoice& usual, RouteTrials::Ticket& ticket) {
  using Limit = RouteSelector::Limit;
  /// The constants are trusted not to be wrong by more than this.
  constexpr double widest_doubt = 4;
  const bool is_one_sided = protocol == Protocol::put || protocol == Protocol::read;
  if (is_one_sided ? peer_.config.packing != PackingChoice::automatic : protocol != Protocol::fetch) return usual;
  const RouteChoice& routed = usual.is_packed ? cheapest(plan, Limit::to_routes) : usual;
  if (!routed.route.has_trials || (!is_one_sided && !routed.route.may_be_left())) return usual;
  // Bytes a second are not the aim while urgent work is about. A long link sets the speed by itself, once a way has had
  // many round trips to fill it.
  if (striper(0).is_hurried() || peer_.outbox().capabilities().round_trip_ns != 0) return usual;
  const RouteChoice& packed = usual.is_packed ? usual : cheapest(plan, Limit::to_frames);
  if (cost_of(usual.is_packed ? routed : packed, plan) > widest_doubt * cost_of(usual, plan)) return usual;
  ticket =
      trials_.begin(protocol, plan.local.kind, plan.remote.kind, plan.bytes, plan.segments.size(), usual.is_packed);
  return ticket.is_packed ? packed : routed;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

void TransferRouter::note_fallback(const std::string& reason) {
  constexpr std::size_t most_kept = 16;
  ++peer_.metrics().fallbacks;
  if (std::ranges::find(fallbacks_, reason) != fallbacks_.end() || fallbacks_.size() == most_kept) return;
  fallbacks_.push_back(reason);
  log_trouble(peer_.config, peer_.name, ": ", reason);
}

Error TransferRouter::forbidden_fallback() const {
  return make_error(Errc::fallback_forbidden, "WEFT_FALLBACK is error, and ",
                    fallbacks_.empty() ? "the peer cannot map this side's region" : fallbacks_.back());
}

}  // namespace weft::detail

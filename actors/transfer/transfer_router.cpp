// Choosing a transfer's route, and keeping the reasons for fallbacks.
#include "actors/transfer/transfer_router.hpp"

#include "engine/observe/log.hpp"

namespace weft::detail {

void TransferRouter::update_routes() {
  std::vector<const Capabilities*> lanes;
  lanes.reserve(stripers_.size());
  for (const auto& striper : stripers_) lanes.push_back(&striper->lane().capabilities());
  selector_ = RouteSelector{lanes, peer_.config};
  peer_.metrics().name_routes(*lanes.front());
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
  // The transfers of one operation overlap, so a route's fixed cost, which is mostly latency, is paid once for all.
  constexpr std::uint64_t least_overlapping = 32 * kib;
  const std::uint64_t alike = plan.bytes >= least_overlapping ? std::max(plan.operation_bytes / plan.bytes, 1UL) : 1;
  const auto cheapest = [&](RouteSelector::Limit among) -> const RouteChoice& {
    return selector_.choose(plan.direction, plan.local.kind, plan.remote.kind, alike * plan.bytes,
                            alike * plan.segments.size(), among);
  };
  const RouteChoice& choice = cheapest(limit);
  if (choice.route.most_under_way == UINT64_MAX) return choice;
  const std::uint64_t under_way = packer_.bytes_under_way() + striper(choice.lane).bytes_under_way();
  return under_way + alike * plan.bytes > choice.route.most_under_way ? cheapest(RouteSelector::Limit::to_frames)
                                                                      : choice;
}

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

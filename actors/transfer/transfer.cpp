// A transfer's life: it picks a way, falls back to frames if that way fails it, and tells its owner the end.
#include "actors/transfer/transfer.hpp"

#include "actors/transfer/arguments.hpp"
#include "actors/worker/peer.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {
namespace {

/// Pages that are scattered over a pool larger than the cache are rarely in it, so a plain store would first fetch
/// each line from memory. A smaller read is left to the cache, since its caller may well use the bytes next.
bool lands_in_cold_pages(const Transfer::Plan& plan) noexcept {
  return plan.direction == Direction::read && plan.segments.size() > 1 && plan.bytes >= mib && plan.shared != nullptr &&
         outgrows_cache(plan.shared->size());
}

}  // namespace

void Transfer::Plan::describe(Chunk& chunk) const noexcept {
  chunk.direction = direction;
  chunk.key = key;
  chunk.location = local;
  chunk.shared = shared;
  chunk.spans_regions = spans_regions;
  chunk.regions = regions;
  chunk.pages = pages;
  chunk.spares_kernels = spares_kernels;
}

const RouteChoice& Transfer::way_for(const Peer& peer, const Plan& plan, RouteSelector::Limit limit) {
  const auto conditional = peer.selection.conditional_ways(plan.direction, plan.local.kind, plan.remote.kind, limit);
  if (!conditional.empty() && !plan.spares_kernels) {
    Chunk whole;
    plan.describe(whole);
    whole.range = {plan.segments.data(), 0, plan.bytes, plan.segments.size()};
    for (const RouteChoice& way : conditional) {
      if (peer.lane(way.lane).suits(whole, plan.operation_bytes)) return way;
    }
  }
  // The transfers of one operation overlap, so a way's fixed cost, which is mostly latency, is paid once for them all.
  constexpr std::uint64_t least_overlapping = 32 * kib;
  const std::uint64_t alike = plan.bytes >= least_overlapping ? std::max(plan.operation_bytes / plan.bytes, 1UL) : 1;
  return peer.selection.choose(plan.direction, plan.local.kind, plan.remote.kind, alike * plan.bytes,
                               alike * plan.segments.size(), limit);
}

void Transfer::start(Peer& peer, Owner& owner, const Plan& plan, Protocol protocol, RouteSelector::Limit limit) {
  peer_ = &peer;
  owner_ = &owner;
  plan_ = plan;
  protocol_ = protocol;
  outcome_ = Outcome::success;
  refusal_ = Refusal::none;
  is_streaming_ = outgrows_cache(std::max(plan.bytes, plan.operation_bytes)) || lands_in_cold_pages(plan);
  take(way_for(peer, plan, limit));
}

void Transfer::take(const RouteChoice& way) {
  cursor_ = landing_ = SegmentCursor{plan_.segments, plan_.bytes};
  turn_bytes_ = 0;
  reads_unanswered_ = 0;
  must_repack_ = false;
  is_packed_ = way.is_packed;
  metrics_row_ = &peer_->metrics.of(plan_.kind, protocol_, way.route.name);
  if (is_packed_) return peer_->packer.add(*this);
  lane_ = way.lane;
  method_ = way.route.method;
  is_conditional_ = way.route.is_conditional;
  is_striped_ = way.route.is_striped;
  first_rank_ = way.route.first_rank;
  end_rank_ = way.route.end_rank;
  peer_->striper(lane_).add(*this);
}

void Transfer::abort() {
  if (!is_settled()) fail(Outcome::aborted);
}

void Transfer::fail(const Error& cause) {
  if (outcome_ == Outcome::success) failure_ = cause;
  fail(Outcome::failed);
}

void Transfer::fail(Outcome outcome, Refusal refusal) {
  if (outcome_ == Outcome::success) {
    outcome_ = outcome;
    refusal_ = refusal;
    // These say nothing of the key, so a rendezvous must not take them for a closed window.
    if (refusal == Refusal::freed || refusal == Refusal::failed) {
      outcome_ = Outcome::failed;
      failure_ = why_refused(refusal, false);
    }
  }
  if (is_packed_) return peer_->packer.stop(*this);
  peer_->striper(lane_).stop(*this);
}

bool Transfer::holds_buffer() const noexcept {
  if (outcome_ == Outcome::success) return !is_settled();
  return std::ranges::any_of(pieces_, &StripedChunk::holds_buffer);
}

void Transfer::review(bool has_changed) {
  if (is_settled() && outcome_ == Outcome::success && !(must_repack_ && plan_.pages != nullptr)) {
    // Every chunk is back, and moving the same bytes twice does no harm.
    if (must_repack_ && is_conditional_)
      return take(peer_->selection.choose(plan_.direction, plan_.local.kind, plan_.remote.kind, plan_.bytes,
                                          plan_.segments.size()));
    if (must_repack_ && peer_->config.allow_fallback) {
      return take(peer_->selection.choose(plan_.direction, plan_.local.kind, plan_.remote.kind, 0, 0,
                                          RouteSelector::Limit::to_frames));
    }
    if (must_repack_) {
      outcome_ = Outcome::failed;
      failure_ = peer_->forbidden_fallback();
    } else {
      metrics_row_->bytes += plan_.bytes;
    }
  }
  if (has_changed || is_settled()) owner_->on_transfer(*this);
}

void Transfer::on_answer(const Answer& answer) { peer_->packer.on(*this, answer); }

}  // namespace weft::detail

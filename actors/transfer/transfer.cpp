// A transfer's life: it takes a route, falls back to another if that proves unusable, and tells its owner the end.
#include "actors/transfer/transfer.hpp"

#include "actors/transfer/arguments.hpp"
#include "actors/transfer/transfer_router.hpp"
#include "engine/support/assert.hpp"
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

void Transfer::start(TransferRouter& router, Owner& owner, const Plan& plan, Protocol protocol,
                     RouteSelector::Limit limit) {
  WEFT_ASSERT(is_settled() && plan.bytes != 0);
  router_ = &router;
  owner_ = &owner;
  plan_ = plan;
  protocol_ = protocol;
  outcome_ = Outcome::success;
  refusal_ = Refusal::none;
  is_streaming_ = outgrows_cache(std::max(plan.bytes, plan.operation_bytes)) || lands_in_cold_pages(plan);
  take(router.choose(plan, limit));
}

void Transfer::take(const RouteChoice& choice) {
  cursor_ = answer_cursor_ = SegmentCursor{plan_.segments, plan_.bytes};
  turn_bytes_ = 0;
  reads_unanswered_ = 0;
  needs_other_route_ = false;
  mover_ = choice.is_packed ? Mover::packer : Mover::striper;
  metrics_row_ = &router_->peer().metrics().of(plan_.kind, protocol_, choice.route.name);
  if (mover_ == Mover::packer) return router_->packer().add(*this);
  lane_ = choice.lane;
  method_ = choice.route.method;
  is_conditional_ = choice.route.is_conditional;
  is_striped_ = choice.route.is_striped;
  first_rank_ = choice.route.first_rank;
  end_rank_ = choice.route.end_rank;
  router_->striper(lane_).add(*this);
}

void Transfer::abort() {
  if (!is_settled()) fail(Outcome::aborted);
}

void Transfer::fail(const Error& cause) {
  if (outcome_ == Outcome::success) failure_ = cause;
  fail(Outcome::failed);
}

void Transfer::fail(Outcome outcome, Refusal refusal) {
  WEFT_ASSERT(mover_ != Mover::none);
  if (outcome_ == Outcome::success) {
    outcome_ = outcome;
    refusal_ = refusal;
    // These two refusals are faults of the GPU memory and not of the key, so a rendezvous must not take them for a
    // closed window.
    if (refusal == Refusal::freed || refusal == Refusal::failed) {
      outcome_ = Outcome::failed;
      failure_ = why_refused(refusal, false);
    }
  }
  if (mover_ == Mover::packer) return router_->packer().stop(*this);
  router_->striper(lane_).stop(*this);
}

bool Transfer::holds_buffer() const noexcept {
  if (outcome_ == Outcome::success) return !is_settled();
  return std::ranges::any_of(chunks_, &StripedChunk::holds_buffer);
}

void Transfer::review(bool has_changed) {
  if (is_settled() && outcome_ == Outcome::success && !(needs_other_route_ && plan_.pages != nullptr)) {
    // Every chunk is back, and moving the same bytes twice does no harm.
    if (needs_other_route_ && is_conditional_)
      return take(router_->selector().choose(plan_.direction, plan_.local.kind, plan_.remote.kind, plan_.bytes,
                                             plan_.segments.size()));
    if (needs_other_route_ && router_->peer().config.allow_fallback) {
      return take(router_->selector().choose(plan_.direction, plan_.local.kind, plan_.remote.kind, 0, 0,
                                             RouteSelector::Limit::to_frames));
    }
    if (needs_other_route_) {
      outcome_ = Outcome::failed;
      failure_ = router_->forbidden_fallback();
    } else {
      metrics_row_->bytes += plan_.bytes;
    }
  }
  if (has_changed || is_settled()) owner_->on_transfer(*this);
}

void Transfer::on_answer(const Answer& answer) { router_->packer().on(*this, answer); }

}  // namespace weft::detail

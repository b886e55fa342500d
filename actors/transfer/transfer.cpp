// A transfer's life: it takes a route, falls back to another if that proves unusable, and tells its owner the end.
#include "actors/transfer/transfer.hpp"

#include "actors/transfer/arguments.hpp"
#include "actors/transfer/transfer_router.hpp"
#include "engine/support/assert.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {
namespace {

/// How far apart the first few pieces and the last one land.
std::uint64_t spread_of(const Transfer::Plan& plan) noexcept {
  const auto place_of = [&](const Segment& segment) -> std::uint64_t {
    return plan.direction == Direction::read ? reinterpret_cast<std::uintptr_t>(segment.local) : segment.offset;
  };
  std::uint64_t lowest = place_of(plan.segments.back()), highest = lowest;
  for (const Segment& segment : plan.segments.first(std::min<std::size_t>(plan.segments.size(), 16))) {
    lowest = std::min(lowest, place_of(segment));
    highest = std::max(highest, place_of(segment));
  }
  return highest - lowest;
}

/// Pages that are scattered over a pool larger than the cache are rarely in it, so a plain store would first fetch
/// each line from memory. A smaller transfer is left to the cache, since the program may well use the bytes next.
bool lands_in_cold_pages(const Transfer::Plan& plan, bool is_packed) noexcept {
  if (plan.segments.size() <= 1) return false;
  if (is_packed && std::max(plan.bytes, plan.operation_bytes) >= mib && outgrows_cache(spread_of(plan))) return true;
  return plan.direction == Direction::read && plan.bytes >= mib && plan.shared != nullptr &&
         outgrows_cache(plan.shared->size());
}

}  // namespace

void Transfer::Plan::describe(Chunk& chunk) const noexcept {
  chunk.direction = direction;
  chunk.key = key;
  chunk.tally = tally;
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
  refusal_ = Refusal::none;
  is_repeated_ = is_held_ = has_lost_chunk_ = false;
  chunks_cut_ = 0;
  const std::uint64_t all_bytes = std::max(plan.bytes, plan.operation_bytes);
  is_urgent_ = plan.priority == Priority::by_size ? all_bytes <= small_operation : plan.priority == Priority::urgent;
  if (is_urgent_) router.peer().loop().note_urgent();
  router.peer().executor.note_started(all_bytes);
  const RouteChoice& usual = router.choose(plan, limit);
  is_optional_ = usual.is_packed;
  take(plan.bytes < RouteTrials::least_bytes ? usual : router.choose_by_trial(plan, protocol, usual, ticket_));
}

void Transfer::take(const RouteChoice& choice) {
  cursor_ = answer_cursor_ = SegmentCursor{plan_.segments, plan_.bytes};
  turn_bytes_ = 0;
  reads_unanswered_ = 0;
  outcome_ = Outcome::success;
  is_streaming_ =
      outgrows_cache(std::max(plan_.bytes, plan_.operation_bytes)) || lands_in_cold_pages(plan_, choice.is_packed);
  striper_ = choice.is_packed ? nullptr : &router_->striper(choice.lane);
  metrics_row_ = &router_->peer().metrics().of(plan_.kind, protocol_, choice.route.name);
  if (striper_ == nullptr) return router_->packer().add(*this);
  method_ = choice.route.method;
  is_conditional_ = choice.route.is_conditional;
  demand_ = {plan_.bytes, plan_.bytes, 0, choice.route.first_rank, choice.route.end_rank, choice.route.is_striped};
  striper_->add(*this);
}

void Transfer::fail(Outcome outcome, Refusal refusal, const Error& cause) {
  if (!has_failed()) {
    // These two refusals are faults of the GPU memory and not of the key, so a rendezvous must not take them for a
    // closed window.
    const bool is_gpu_fault = refusal == Refusal::freed || refusal == Refusal::failed;
    outcome_ = is_gpu_fault ? Outcome::failed : outcome;
    refusal_ = refusal;
    failure_ = is_gpu_fault ? why_refused(refusal, false) : cause;
  }
  striper_ != nullptr ? striper_->stop(*this) : router_->packer().stop(*this);
}

bool Transfer::holds_buffer() const noexcept {
  return has_failed() ? std::ranges::any_of(chunks_, &StripedChunk::holds_buffer) : !is_settled();
}

void Transfer::resume() {
  if (!std::exchange(is_held_, false) || has_failed()) return;
  striper_->resume(*this);
  review(false);
}

void Transfer::review(bool has_changed) {
  if (is_settled() && outcome_ == Outcome::declined) {
    const Repeat answer = ask_to_repeat();
    if (answer == Repeat::undecided) return;
    if (answer == Repeat::needless) outcome_ = Outcome::success;
  }
  if (is_settled() && outcome_ == Outcome::declined && plan_.pages == nullptr) {
    if (is_conditional_ || is_optional_ || router_->peer().config.allow_fallback) {
      is_repeated_ = true;
      const auto limit = is_conditional_ ? RouteSelector::Limit::as_set : RouteSelector::Limit::to_frames;
      return take(router_->selector().choose(plan_.direction, plan_.local.kind, plan_.remote.kind, plan_.bytes,
                                             plan_.segments.size(), limit));
    }
    outcome_ = Outcome::failed;
    failure_ = router_->forbidden_fallback();
  }
  if (is_settled() && outcome_ == Outcome::success) metrics_row_->bytes += plan_.bytes;
  end_trial();
  if (has_changed || is_settled()) owner_->on_transfer(*this);
}

void Transfer::end_trial() {
  if (ticket_.is_open && is_settled()) router_->trials().end(ticket_, plan_.bytes, outcome_ == Outcome::success);
}

void Transfer::on_answer(const Answer& answer) { router_->packer().on(*this, answer); }

std::optional<std::uint64_t> Transfer::first_chunks() const noexcept {
  if (is_repeated_ || has_lost_chunk_ || (striper_ != nullptr && striper_ != &router_->striper(0))) return std::nullopt;
  return chunks_cut_;
}

bool Transfer::goes_on_alone() const noexcept { return striper_ != nullptr && striper_->lane().moves_chunks_alone(); }

}  // namespace weft::detail

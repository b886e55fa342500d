// The laps, the trials and their verdicts.
#include "actors/selection/route_trials.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace weft::detail {
namespace {

constexpr std::uint64_t work_per_transfer = 8 * kib;
constexpr std::uint64_t least_lap_work = 2 * mib;
constexpr std::int32_t least_lap_transfers = 8;

/// The other way is given up early if its best lap is slower by more than this, divided by the laps that are judged.
constexpr float hopeless_lag = 0.5F;
/// The other way takes over if it needs less than this share of the time.
constexpr float winning_lead = 0.97F;
/// A class rests for this many laps for each that its trial has lost, so trials cost half a percent.
constexpr float rest_per_lost_lap = 200;
constexpr float least_class_rest = 64, most_class_rest = 4096;
constexpr std::size_t most_verdicts = 32;

std::uint8_t bits_of(std::uint64_t size) noexcept { return static_cast<std::uint8_t>(std::bit_width(size | 1U) - 1); }

/// The mean of the middle half. A stall makes one lap slow, and a late burst of completions makes the next one fast.
float middle_of(std::span<float> costs) noexcept {
  std::ranges::sort(costs);
  const std::span middle = costs.subspan(costs.size() / 4, (costs.size() + 1) / 2);
  return std::accumulate(middle.begin(), middle.end(), 0.0F) / static_cast<float>(middle.size());
}

}  // namespace

RouteTrials::Ticket RouteTrials::begin(Protocol protocol, MemoryKind local, MemoryKind remote, std::uint64_t bytes,
                                       std::size_t segments, bool is_packed) noexcept {
  if (under_way_ != 0) {
    lone_run_ = 0;
  } else {
    if (lone_run_ < lone_run_to_trust) ++lone_run_;
    if (stage_ != Stage::resting) counted_until_ns_ = now_ns_();
  }
  under_way_ += bytes + work_per_transfer;
  peak_ = std::max(peak_, under_way_);

  const std::uint8_t piece_bits = segments > 1 ? bits_of(bytes / segments) : 0;
  const TransferClass of{protocol, local, remote, bits_of(bytes), piece_bits, lone_run_ < lone_run_to_trust};
  if (stage_ != Stage::resting && of == tried_.of)
    return {of, true, tried_.is_packed != (stage_ == Stage::other_way && under_way_ <= most_at_stake_)};
  const Verdict* verdict = find(of);
  return {of, true, verdict != nullptr ? verdict->is_packed : is_packed};
}

void RouteTrials::end(Ticket& ticket, std::uint64_t bytes, bool has_succeeded) {
  const std::uint64_t work = bytes + work_per_transfer;
  ticket.is_open = false;
  under_way_ -= work;
  if (stage_ != Stage::resting && under_way_ == 0) count_time();
  if (!has_succeeded || ++lap_transfers_ <= 0) return;
  lap_work_ += work;
  if (stage_ == Stage::own_way) majority_ += static_cast<std::int64_t>(work) * (ticket.of == tried_.of ? 2 : -1);
  // Transfers may complete in bursts, so a lap is a whole number of times what is under way.
  if (lap_work_ < least_lap_work || lap_transfers_ < least_lap_transfers || lap_work_ % peak_ >= work) return;

  if (stage_ == Stage::resting) {
    consider(ticket, bytes);
  } else {
    if (under_way_ != 0) count_time();
    on_timed_lap(static_cast<float>(std::max<std::uint64_t>(lap_ns_, 1)) / static_cast<float>(lap_work_));
  }
  // A lap of rest leaves one transfer out, or a program that alternates would always show the same class at its end.
  lap_transfers_ = stage_ == Stage::resting ? -1 : 0;
  lap_work_ = lap_ns_ = 0;
  peak_ = under_way_;
}

RouteTrials::Verdict* RouteTrials::find(const TransferClass& of) noexcept {
  const auto found = std::ranges::find(verdicts_, of, &Verdict::of);
  return found != verdicts_.end() ? &*found : nullptr;
}

void RouteTrials::count_time() noexcept {
  const std::uint64_t now = std::max(now_ns_(), counted_until_ns_);
  lap_ns_ += now - std::exchange(counted_until_ns_, now);
}

/// The transfer that ends a lap stands for it, so a class is considered in proportion to its work.
void RouteTrials::consider(const Ticket& ticket, std::uint64_t bytes) noexcept {
  if (laps_ < least_rest) ++laps_;
  Verdict* verdict = find(ticket.of);
  if (verdict != nullptr && verdict->laps_to_rest != 0) {
    --verdict->laps_to_rest;
    return;
  }
  if (laps_ < least_rest) return;
  stage_ = Stage::own_way;
  tried_ = ticket;
  if (verdict != nullptr) tried_.is_packed = verdict->is_packed;
  bytes_per_work_ = static_cast<float>(bytes) / static_cast<float>(bytes + work_per_transfer);
  laps_ = 0;
  majority_ = 0;
  counted_until_ns_ = now_ns_();
}

/// The first lap of each way is not judged: earlier transfers are still under way, and the caches are as they left
/// them.
void RouteTrials::on_timed_lap(float cost) {
  const unsigned judged = laps_++;
  if (judged != 0) costs_[judged - 1] = cost;
  const std::span<float> costs{costs_.data(), judged};
  const bool is_complete = judged == costs_.size();
  if (stage_ == Stage::other_way) {
    lost_laps_ += cost / own_cost_ - 1;
    const bool is_hopeless =
        judged >= 2 && std::ranges::min(costs) / own_cost_ - 1 > hopeless_lag / static_cast<float>(judged);
    if (is_complete || is_hopeless) conclude(middle_of(costs));
  } else if (is_complete && majority_ < 0) {
    // Its way would not show amid the rest, so it goes by the constants. Nothing was lost, so the next may follow.
    if (const Verdict* verdict = find(tried_.of)) verdicts_.erase(verdicts_.begin() + (verdict - verdicts_.data()));
    stage_ = Stage::resting;
    laps_ = least_rest;
  } else if (is_complete) {
    stage_ = Stage::other_way;
    laps_ = 0;
    own_cost_ = middle_of(costs);
    lost_laps_ = 0;
    most_at_stake_ = 2 * peak_;  // Or a sudden flood would all go the way that is probably slower.
  }
}

void RouteTrials::conclude(float other_cost) {
  stage_ = Stage::resting;
  laps_ = 0;
  const float lead = other_cost / own_cost_;
  Verdict* verdict = find(tried_.of);
  if (verdict == nullptr) {
    if (verdicts_.size() == most_verdicts) verdicts_.erase(verdicts_.begin());
    verdict = &verdicts_.emplace_back(Verdict{.of = tried_.of, .is_packed = tried_.is_packed});
  }
  verdict->packed_gb_per_s = bytes_per_work_ / (tried_.is_packed ? own_cost_ : other_cost);
  verdict->routed_gb_per_s = bytes_per_work_ / (tried_.is_packed ? other_cost : own_cost_);
  verdict->lead = std::sqrt(verdict->lead * lead);
  if (verdict->lead < winning_lead) {
    verdict->is_packed = !verdict->is_packed;
    verdict->lead = 1 / verdict->lead;
  }
  // A lap's worth of transfers still go the other way. If that way was faster, the next trial follows soon.
  const float rest = lead < 1 ? 0 : rest_per_lost_lap * (lost_laps_ + lead - 1);
  verdict->laps_to_rest = static_cast<std::uint32_t>(std::clamp(rest, least_class_rest, most_class_rest));
}

}  // namespace weft::detail

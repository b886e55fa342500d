// Reading the quotas, and what their groups have used.
#include "engine/runtime/spin_budget.hpp"

#include <algorithm>
#include <ctime>
#include <thread>

#include "engine/support/cgroup.hpp"

namespace weft::detail {
namespace {

using Nanos = std::chrono::duration<double, std::nano>;

/// Nothing in version 1, if `cpuacct` is mounted apart from `cpu`.
std::optional<double> used_by_group(const std::string& folder) {
  if (const auto used_ns = number_in_file(folder + "/cpuacct.usage")) return static_cast<double>(*used_ns);
  if (!number_in_file(folder + "/cpu.max", 1)) return std::nullopt;
  const auto used_us = number_in_file(folder + "/cpu.stat", 1);
  return used_us ? std::optional{1e3 * static_cast<double>(*used_us)} : std::nullopt;
}

double used_by_process() noexcept {
  timespec time{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return 1e9 * static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec);
}

}  // namespace

SpinBudget& SpinBudget::of_process() {
  return made_once([] { return SpinBudget{}; });
}

void SpinBudget::find_quotas(const std::string& root) {
  const double cpus = std::max(std::thread::hardware_concurrency(), 1U);
  std::vector<Quota> found;
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    auto quota_us = number_in_file(folder + "/cpu.max"), period_us = number_in_file(folder + "/cpu.max", 1);
    if (!period_us) {
      quota_us = number_in_file(folder + "/cpu.cfs_quota_us");
      period_us = number_in_file(folder + "/cpu.cfs_period_us");
    }
    if (!quota_us || period_us.value_or(0) == 0) continue;
    const double quota = 1e3 * static_cast<double>(*quota_us), period = 1e3 * static_cast<double>(*period_us);
    const std::optional<double> used = used_by_group(folder);
    // The kernel's count lags by a tick for each thread. If it keeps none, the group's other processes are unknown.
    constexpr double lag_ns = 8e6;
    const double allowed = std::max(quota / 4, used ? quota * 3 / 4 - lag_ns : 0);
    found.push_back({used ? folder : "", allowed / period, allowed / 6, 0, used.value_or(used_by_process())});
  }
  const std::scoped_lock lock{mutex_};
  const auto is_same = [](const Quota& left, const Quota& right) {
    return left.folder == right.folder && left.rate == right.rate && left.capacity == right.capacity;
  };
  if (std::ranges::equal(quotas_, found, is_same)) return;
  quotas_ = std::move(found);
  cpus_ = cpus;
  reviewed_at_ = Clock::now();
  is_allowed_ = true;
  next_review_ = quotas_.empty() ? Clock::time_point::max() : reviewed_at_;
}

void SpinBudget::review(Clock::time_point now) noexcept {
  const std::scoped_lock lock{mutex_};
  if (now < next_review_.load()) return;
  const double passed = Nanos{now - std::exchange(reviewed_at_, now)}.count();
  // The next review comes when a balance could at the soonest have changed its sign.
  double until_spent = 1e8, until_earned = 0;
  for (Quota& quota : quotas_) {
    const auto used = attempt([&] { return quota.folder.empty() ? used_by_process() : used_by_group(quota.folder); });
    const double total = used && *used ? **used : quota.used;
    const double spent = std::max(total - std::exchange(quota.used, total), 0.0);
    quota.balance = std::clamp(quota.balance + quota.rate * passed - spent, -6 * quota.capacity, quota.capacity);
    until_spent = std::min(until_spent, quota.balance / cpus_);
    until_earned = std::max(until_earned, -quota.balance / quota.rate);
  }
  is_allowed_ = until_spent >= 0;
  next_review_ = now + std::chrono::duration_cast<Clock::duration>(Nanos{std::max({until_spent, until_earned, 1e6})});
}

}  // namespace weft::detail

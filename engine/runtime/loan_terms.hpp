// For how long a caller keeps a threaded executor, and when it is next lent.
//
// A loan is a bet that the caller goes on driving. Its lease starts short, and grows while the caller renews it. A loan
// that has kept work waiting is a lost bet, and each in a row doubles the pause before the next.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace weft::detail {

/// Only the executor's owner may call. All times are nanoseconds of `rough_time_ns`.
class LoanTerms {
 public:
  /// A renewal is a system call of 2 us, and is due after half of the lease.
  static constexpr std::uint64_t first_lease = 100'000, longest_lease = 400'000;
  /// A caller that starts work and then waits for it does so within this time.
  static constexpr std::uint64_t summons = 20'000;
  /// So many posts in so short a time are small ones, which cost more to post than to run. A burst has fewer.
  static constexpr std::uint64_t posts_in_stream = 4096, time_of_stream = 2'000'000;

  void begin(std::uint64_t now) noexcept {
    began_ = seen_at_ = worked_at_ = now;
    summoned_at_ = lease_ = neglect_ = 0;
    stride_ = until_look_ = 1;
    is_summoned_ = false;
  }
  /// Returns the pause before the next loan.
  std::uint64_t end(std::uint64_t now, bool has_delayed_work) noexcept {
    if (now - began_ > long_loan) return pause_ = 0;
    pause_ = has_delayed_work ? std::clamp(2 * pause_, shortest_pause, longest_pause) : pause_ / 2;
    return has_delayed_work ? pause_ : 0;
  }

  [[nodiscard]] bool is_renewal_due(std::uint64_t now) const noexcept {
    return is_summoned_ || now - renewed_at_ >= lease_ / 2;
  }
  /// Returns the new lease.
  std::uint64_t renew(std::uint64_t now) noexcept {
    renewed_at_ = now;
    neglect_ /= 2;
    is_summoned_ = false;
    return lease_ = std::clamp(2 * lease_, first_lease, longest_lease);
  }
  /// A call has started work that must not wait for the lease to end. Says whether to cut that short, which a loop that
  /// waits for each such call need not pay for every time.
  bool summon(std::uint64_t now) noexcept {
    seen_at_ = worked_at_ = now;
    if (is_summoned_ || now - summoned_at_ < longest_lease / 2) return false;
    summoned_at_ = now;
    return is_summoned_ = true;
  }

  /// Counts a call. True ever more rarely while they are quick, since reading the clock costs as much as one does.
  bool is_look_due() noexcept { return --until_look_ == 0; }
  /// After that: whether the call has to turn the loop, since its caller may never wait.
  bool is_turn_due(std::uint64_t now) noexcept {
    const std::uint64_t absence = now - seen_at_;
    until_look_ = stride_ = absence < quick_stride ? std::min(2 * stride_, longest_stride) : 1;
    worked_at_ = now;
    // Later than a wait would renew the lease, so that a caller that does wait has no turns in its calls.
    if (!is_summoned_ && (absence > long_absence || now - renewed_at_ >= lease_ * 3 / 4)) return true;
    seen_at_ = now;
    return false;
  }
  /// Before that: whether the calls come so fast that those which skip the count may do so.
  [[nodiscard]] bool are_calls_rapid(std::uint64_t now) const noexcept {
    return stride_ == longest_stride && now - seen_at_ < quick_stride / 4;
  }
  void on_turn(std::uint64_t began, std::uint64_t ended, bool worked, bool is_in_call) noexcept {
    const std::uint64_t absence = began - std::exchange(seen_at_, ended);
    if (!worked) return;
    worked_at_ = ended;
    neglect_ += std::min((absence > long_absence ? absence : 0) + (is_in_call ? ended - began : 0), most_at_once);
  }
  /// Whether work has again and again waited for the caller, or held up its calls. The worker's thread then does
  /// better.
  [[nodiscard]] bool is_neglected() const noexcept { return neglect_ > most_neglect; }
  [[nodiscard]] std::uint64_t idle_for(std::uint64_t now) const noexcept { return now - std::min(worked_at_, now); }

 private:
  static constexpr std::uint64_t long_loan = 2'000'000, shortest_pause = 50'000, longest_pause = 25'000'000;
  static constexpr std::uint64_t quick_stride = 4000, long_absence = 40'000, most_at_once = 100'000,
                                 most_neglect = 120'000;
  static constexpr unsigned longest_stride = 16;

  unsigned until_look_ = 1;
  unsigned stride_ = 1;
  bool is_summoned_ = false;
  std::uint64_t lease_ = 0;
  std::uint64_t renewed_at_ = 0;
  std::uint64_t seen_at_ = 0;
  std::uint64_t worked_at_ = 0;
  std::uint64_t neglect_ = 0;
  std::uint64_t summoned_at_ = 0;
  std::uint64_t began_ = 0;
  std::uint64_t pause_ = 0;
};

}  // namespace weft::detail

// How kernels learn that a peer takes no more operations. Not part of the API.
#pragma once

#include <weft/device/atomics.hpp>

namespace weft::device::detail {

/// A kernel learns of it at most this long after the worker has. One thread asks again at half time, so that a kernel
/// that keeps posting never has to wait for the answer.
inline constexpr std::uint64_t hearsay_lasts_ns = 1'000'000;

// Relaxed, apart from the time: a status only ever goes from good to bad, and publishes nothing.
WEFT_DEVICE Status ask_again(Hearsay& hearsay, const Verdict& verdict, std::uint64_t news_at_ns) {
  for (;;) {
    if (is_due(hearsay.asked_at_ns, 4000)) {
      const std::uint64_t time_ns = now_ns();
      if (const std::uint64_t status = load_relaxed(&verdict.refusal)) store_relaxed(&hearsay.status, status);
      raise_to(&hearsay.heard_at_ns, time_ns);
    }
    // Acquire: a time comes with the status that was heard then.
    const std::uint64_t heard_at_ns = load_acquire(&hearsay.heard_at_ns);
    const auto status = static_cast<Status>(load_relaxed(&hearsay.status));
    if (status != Status::ok || (heard_at_ns > news_at_ns && now_ns() < heard_at_ns + hearsay_lasts_ns)) return status;
    pause(100);
  }
}

/// Why new operations fail, by one of the list's verdicts. What was heard before `news_at_ns` is not trusted.
WEFT_DEVICE Status refusal_of(const List& list, std::uint32_t verdict, std::uint64_t news_at_ns) {
  Hearsay& hearsay = list.hearsay[verdict];
  const std::uint64_t heard_at_ns =
      news_at_ns == 0 ? load_relaxed(&hearsay.heard_at_ns) : load_acquire(&hearsay.heard_at_ns);
  const auto status = static_cast<Status>(load_relaxed(&hearsay.status));
  if (status != Status::ok || (heard_at_ns > news_at_ns && now_ns() - heard_at_ns < hearsay_lasts_ns / 2))
    return status;
  return ask_again(hearsay, list.verdicts[verdict], news_at_ns);
}

}  // namespace weft::device::detail

// What the library knows of an error beyond its code and message: whether the program has seen it, and when.
#pragma once

#include <weft/error.hpp>

namespace weft::detail {

struct ErrorInternals {
  /// The same error, for which `is_outcome_unknown` is true.
  static Error with_unknown_outcome(const Error& error);
  /// The same error, but whoever sees it has seen `cause` too.
  static Error quoting(const Error& error, const Error& cause);

  /// How many errors this process has seen so far. Any thread may call.
  static std::uint64_t count_seen() noexcept;
  /// Counts one that the program foresees, as it does when it cancels, and gives the new count.
  static std::uint64_t foresee() noexcept;
  /// `error` is the one that was foreseen as `count`.
  static void mark_foreseen(const Error& error, std::uint64_t count) noexcept;
  /// What that count became when `error` was first seen, or 0.
  static std::uint64_t seen_as(const Error& error) noexcept;
  /// Whether it has not been seen, and this is its only copy.
  static bool is_dropped_unseen(const Error& error) noexcept;
};

}  // namespace weft::detail

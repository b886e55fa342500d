// What to measure: the part of the client's command line that both sides act on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "perf/job.hpp"

namespace weft::apps::perf {

enum class Operation : std::uint8_t { tag, tag_sync, active, put, get, fetch_add, swap, compare_swap };

enum class Shape : std::uint8_t {
  ping_pong,   ///< The sides take turns.
  stream,      ///< One way, with many in flight.
  one_by_one,  ///< A stream whose window is 1 unless the user widens it.
};

struct Test {
  std::string_view name;
  Operation operation;
  Shape shape;
  std::optional<Verb> verb = std::nullopt;  ///< Of a test that only kernels run.
};

/// As the flags and the reports spell them, in the order of their enumerations.
inline constexpr std::array<std::string_view, 4> level_names{"thread", "warp", "block", "grid"};
inline constexpr std::array<std::string_view, 3> channel_choice_names{"single", "random", "per-thread"};
std::string_view name(Verb verb);

std::optional<std::size_t> find_test(std::string_view name);
std::string test_names();

struct Plan {
  static constexpr std::uint64_t max_bytes = std::uint64_t{1} << 40;
  static constexpr std::uint64_t max_elements = std::uint64_t{1} << 22;
  static constexpr std::uint64_t max_iterations = 1'000'000'000'000'000;
  static constexpr std::uint64_t max_window = 65'536;
  static constexpr std::uint64_t max_pairs = 256;
  static constexpr std::uint64_t max_gpu = 255;
  static constexpr std::uint64_t max_threads = 1024;
  static constexpr std::uint64_t max_blocks = 65'535;
  static constexpr std::uint64_t max_device_lists = 4096;

  std::uint64_t test_index = 0;
  std::vector<std::uint64_t> sizes;  ///< One, or with `list` one for each element.
  std::uint64_t iterations = 0;
  std::uint64_t warm_up = 0;
  std::uint64_t window = 0;  ///< 0 leaves the choice to `runs`.
  std::uint64_t pairs = 1;
  bool list = false;
  bool sleep = false;
  bool threaded = false;
  bool heap = false;
  bool wildcard = false;
  bool unexpected = false;
  bool verify = false;
  bool sweep = false;
  bool source_on_gpu = false;
  bool target_on_gpu = false;
  bool from_kernel = false;
  std::uint64_t client_gpu = 0;
  std::uint64_t server_gpu = 0;
  Posting posting;  ///< With `from_kernel`.

  [[nodiscard]] const Test& test() const;
  [[nodiscard]] bool ping_pong() const { return test().shape == Shape::ping_pong; }
  /// Of one operation.
  [[nodiscard]] std::uint64_t bytes() const;
  [[nodiscard]] bool uses_gpu() const { return source_on_gpu || target_on_gpu; }
  /// Whether the list goes as pages.
  [[nodiscard]] bool paged() const;
  /// With `from_kernel`.
  [[nodiscard]] Verb verb() const;
  /// The operations in one iteration of one pair.
  [[nodiscard]] std::uint64_t posters() const { return from_kernel ? posting.posters() : 1; }
  /// The payloads that each poster keeps apart.
  [[nodiscard]] std::uint64_t slots() const { return verify ? window : 1; }
  /// As many iterations as move a gigabyte, or fewer where kernels would take seconds over that.
  [[nodiscard]] std::uint64_t modest_iterations() const;

  /// Throws if the plan makes no sense.
  void check() const;
  /// One plan for each size to measure, with its window settled.
  [[nodiscard]] std::vector<Plan> runs() const;

  [[nodiscard]] std::vector<std::uint64_t> encode() const;
  /// Checks what it reads.
  static Plan decode(std::span<const std::byte> message);
};

}  // namespace weft::apps::perf

// The fixture for GPU memory: two connected ends, over some lanes, in one process or in two.
#pragma once

#include "gpu/support/cuda.hpp"
#include "gpu/support/end.hpp"
#include "gpu/support/image.hpp"

#include <weft/cuda.hpp>

#include <gmock/gmock.h>

namespace weft::test {

struct Route {
  std::string transports;
  Mode mode;
  Place place;  ///< Of the far end.
};
std::ostream& operator<<(std::ostream& stream, const Route& route);

/// Each set of lanes, in one process and in two, in both modes.
std::vector<Route> all_routes();
/// Half of those: the modes take turns.
std::vector<Route> main_routes();
/// Those of the main routes that have this place, or that have cuda_ipc.
std::vector<Route> routes_to(Place place);
std::vector<Route> mapping_routes();

/// The kinds of memory at the near and the far end, or at a message's sender and receiver.
struct Pairing {
  Kind first;
  Kind second;
};
std::ostream& operator<<(std::ostream& stream, Pairing pairing);
inline constexpr Pairing gpu_to_gpu{Kind::gpu, Kind::gpu};
inline constexpr std::array main_pairings{gpu_to_gpu, Pairing{Kind::gpu, Kind::heap}, Pairing{Kind::heap, Kind::gpu}};
inline constexpr std::array all_pairings{main_pairings[0], main_pairings[1], main_pairings[2],
                                         Pairing{Kind::gpu, Kind::allocated}, Pairing{Kind::allocated, Kind::gpu}};

/// The largest message from GPU memory that goes eagerly.
inline constexpr std::size_t gpu_eager_limit = 32 * KiB;
/// Values for `advance` that interrupt a transfer before it starts, on its way, and after.
inline constexpr std::array gpu_race_steps{0, 1, 3, 8, 32};

/// A put or read of the near end, with its memory: the source holds a pattern, and the destination zeroes.
struct Move {
  Verb verb;
  Layout layout;
  std::uint64_t seed;
  Block local;
  Block remote;
  RemoteRegion key;
};

class GpuPair : public ::testing::TestWithParam<Route> {
 protected:
  void SetUp() override;
  /// Also checks that neither end's CUDA context has been poisoned.
  void TearDown() override;
  /// Starts afresh, with these settings at both ends.
  void connect(Settings settings = {});

  [[nodiscard]] static bool is_apart() { return GetParam().place != Place::same_process; }
  [[nodiscard]] static bool has_cuda_ipc() { return GetParam().transports.ends_with("cuda_ipc"); }
  [[nodiscard]] static bool has_gpu_direct();
  /// The route of a put or read between these kinds, as metrics name it.
  [[nodiscard]] static std::string route_for(Pairing pairing, std::size_t size = 0);

  /// Calls `body` for both verbs and each pairing.
  static void for_each_way(std::span<const Pairing> pairings, const std::function<void(Verb, Pairing)>& body);

  /// Waits, and drives the near worker meanwhile.
  Result<std::uint64_t> outcome(Started operation);
  static bool is_ready(Started operation);
  /// Drives the workers until `condition` holds. False at the deadline.
  [[nodiscard]] bool eventually(const std::function<bool()>& condition);
  /// Lets the workers and the GPU work a little.
  void advance(int steps);
  /// Flushes, makes two round trips, and waits for the GPU, so that whatever was on its way has landed.
  void settle();

  Move prepare(Verb verb, Pairing pairing, Layout layout, int near_gpu = 0, int far_gpu = 0);
  /// Posts the layout as a list. The future stands for the data being at its destination.
  Future<void> start(const Move& move, const Signal& signal = {});
  Bytes destination(const Move& move);
  [[nodiscard]] static Bytes image(const Move& move);
  ::testing::AssertionResult arrived(const Move& move) { return equal(destination(move), image(move)); }
  /// Checks the outcome, the bytes, and the route in the metrics. By default it posts a list and expects `route_for`.
  void expect_arrival(const Move& move, const std::function<Future<void>()>& post = {}, std::string route = {});
  /// Sends between bare pointers at odd offsets, and checks the size, the bytes and those around them.
  void expect_message(End& from, End& to, Pairing pairing, std::size_t size);
  /// After bad input: GPU memory still moves.
  void expect_still_working();

  /// What both ends have counted for this protocol and route.
  std::uint64_t bytes_by(std::string_view protocol, std::string_view route);
  /// Both ends' metrics and explanations, for a failure message.
  std::string report();
  RemoteRegion import(Block block) { return here->context.import_key(far->key(block)); }

  std::unique_ptr<End> far;
  std::unique_ptr<End> near;
  Party* here = nullptr;  ///< The near end's state.

 private:
  std::uint64_t last_seed_ = 1000;
};

}  // namespace weft::test

#define WEFT_ON_ROUTES(suite, chosen) \
  INSTANTIATE_TEST_SUITE_P(Routes, suite, ::testing::ValuesIn(chosen), ::testing::PrintToStringParamName())

// The fixture: side `a`, whose kernels put, and side `b`, whose memory they reach by one route at one level.
#pragma once

#include "channels/launch.hpp"
#include "channels/machine.hpp"
#include "support/traffic.hpp"

#include <gmock/gmock.h>

#include <deque>
#include <memory>

namespace weft::test {

/// All but the first go through the queues.
enum class Route : std::uint8_t { mapped, shm_to_gpu, tcp_to_gpu, shm_to_host, shm_to_heap, tcp_to_host };
using Routes = std::vector<Route>;
using Levels = std::vector<Level>;

inline const Routes every_route{Route::mapped,      Route::shm_to_gpu,  Route::tcp_to_gpu,
                                Route::shm_to_host, Route::shm_to_heap, Route::tcp_to_host};
inline const Routes routes_to_gpu{Route::mapped, Route::shm_to_gpu, Route::tcp_to_gpu};
/// Nothing arrives by these unless the peer's worker runs, and they take no kernel of Weft's.
inline const Routes served_routes{Route::shm_to_heap, Route::tcp_to_host};
inline const Levels every_level{Level::thread, Level::warp, Level::block, Level::grid};
inline const Levels below_grid{Level::thread, Level::warp, Level::block};

bool ends_in_gpu(Route route);
const char* transports_of(Route route);

struct Scene {
  Route route;
  Level level;
};
std::ostream& operator<<(std::ostream& stream, const Scene& scene);

/// Every pair. Host threads leave out the warp, which to them is just another block.
std::vector<Scene> scenes(const Routes& routes, const Levels& levels = every_level);
/// Each level mapped, and on two of the queued routes in turn.
std::vector<Scene> some_scenes();

std::string scene_name(const ::testing::TestParamInfo<Scene>& info);
/// For kernels that wait for the queue. Into GPU memory, that takes Weft's kernels beside them.
std::string waiting_scene_name(const ::testing::TestParamInfo<Scene>& info);

/// Host threads take far longer over a call than a GPU does.
inline std::uint32_t scaled(std::uint32_t on_gpu, std::uint32_t on_host) {
  return machine::is_real() ? on_gpu : on_host;
}

/// Zeroed GPU memory.
class GpuMemory {
 public:
  explicit GpuMemory(std::size_t size, int gpu = 0);
  [[nodiscard]] std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

 private:
  std::unique_ptr<std::byte, void (*)(std::byte*)> memory_;
  std::size_t size_;
};

/// These take any kind of memory.
Bytes download(std::span<const std::byte> bytes);
void overwrite(std::span<std::byte> bytes, const Bytes& content);
std::uint64_t word_at(const Region& region, std::size_t index = 0);

inline constexpr std::uint64_t source_seed = 7;

class Rig : public ::testing::TestWithParam<Scene> {
  std::deque<GpuMemory> gpu_memory_;  // Outlives the regions and the workers.

 protected:
  /// The elements of `list`.
  static constexpr std::uint32_t data = 0, tally = 1;
  static constexpr std::size_t word_count = 8;

  void SetUp() override;

  [[nodiscard]] static Route route() { return GetParam().route; }
  [[nodiscard]] static Level level() { return GetParam().level; }
  /// One team, or with `teams`, that many blocks of one team each. A grid is always one team.
  [[nodiscard]] static Shape shape(std::uint32_t teams = 1);
  [[nodiscard]] static Settings smallest_queues() { return {{"channel_size", "65536"}}; }

  /// Makes `a` with its `source`, and no peer.
  void prepare_alone(std::size_t size, const Settings& settings = {}, Mode mode = Mode::threaded);
  /// Makes all the members. `settings` and `mode` are for `a`.
  void prepare(std::size_t size, const Settings& settings = {}, Mode mode = Mode::threaded);
  /// Connects `a` to a new side, which allows only the route's lanes. Returns it and the way to it.
  std::pair<Side&, Endpoint> add_side(Route by);

  /// Zeroed memory.
  [[nodiscard]] Region gpu_region(const Side& side, std::size_t size, Access access = Access::read_write);
  [[nodiscard]] Region region_for(Route by, Side& side, std::size_t size);
  template <class T>
  [[nodiscard]] const T* upload(const std::vector<T>& values) {
    std::byte* memory = gpu_memory_.emplace_back(values.size() * sizeof(T)).bytes().data();
    machine::copy(memory, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<const T*>(memory);
  }

  [[nodiscard]] Future<DeviceList> try_list(const std::vector<Element>& elements) const {
    return make_device_list(a->worker, elements);
  }
  [[nodiscard]] DeviceList list_of(const std::vector<Element>& elements) const { return must(try_list(elements)); }
  /// With the elements `data` and `tally`.
  [[nodiscard]] DeviceList list_to(const RemoteSlice& remote) const;

  /// What a region of `b` holds.
  [[nodiscard]] Bytes look_at(const Region& region) const;
  /// Notes that this part of `source` is to be in `target`.
  void expect(const Part& part);
  /// `target` holds what is expected, and zeroes everywhere else.
  [[nodiscard]] ::testing::AssertionResult is_as_expected() const;
  /// The same, after a flush of `list`, and the first word has this value.
  [[nodiscard]] ::testing::AssertionResult has_arrived(std::uint64_t count) const;

  std::deque<Side> sides;
  std::deque<Listener> listeners;
  Side* a = nullptr;
  Side* b = nullptr;
  Region source;            ///< `a`'s, in GPU memory, with the pattern for `source_seed`.
  Region target;            ///< `b`'s, as long.
  Region words;             ///< `b`'s counters.
  DeviceList list;          ///< From `source` to `target` and `words`.
  DeviceCounters counters;  ///< `words`, if they are in GPU memory.

 private:
  Bytes original_;
  Bytes expected_;
};

}  // namespace weft::test

#define WEFT_IN_SCENES(suite, chosen) \
  INSTANTIATE_TEST_SUITE_P(Scenes, suite, ::testing::ValuesIn(chosen), ::weft::test::scene_name)
#define WEFT_WAITING_IN_SCENES(suite, chosen) \
  INSTANTIATE_TEST_SUITE_P(Scenes, suite, ::testing::ValuesIn(chosen), ::weft::test::waiting_scene_name)

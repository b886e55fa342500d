// Striping: the cost of choosing a path for a chunk, and whole reads over 1 to 4 tcp paths.
#include <benchmark/benchmark.h>

#include <deque>

#include "actors/transfer/path_picker.hpp"
#include "support/loopback.hpp"

namespace weft::detail {
namespace {

void pick_a_path(benchmark::State& state) {
  const auto paths = static_cast<unsigned>(state.range(0));
  Capabilities lane;
  lane.max_chunk = 1U << 20U;
  lane.path_depth = 8;
  lane.path_window = 4 * lane.max_chunk;
  for (unsigned rank = 0; rank < paths; ++rank) lane.paths.push_back({"", "", rank, 128U << 10U, true});
  PathPicker picker{lane};
  constexpr std::uint64_t plenty = std::uint64_t{1} << 40U;
  PathPicker::TimePoint now;
  std::deque<std::pair<PathPicker::Pick, PathPicker::TimePoint>> in_flight;
  for ([[maybe_unused]] auto round : state) {
    now += std::chrono::microseconds{100};
    if (in_flight.size() == paths) {
      const auto [done, started] = in_flight.front();
      in_flight.pop_front();
      picker.on_end(done.path, done.path, done.bytes, started, now);
    }
    const auto pick = picker.pick({plenty, plenty, plenty, 0, paths, true});
    if (!pick) return state.SkipWithError("no path was free");
    picker.on_start(pick->path, pick->bytes);
    in_flight.emplace_back(*pick, now);
  }
}
BENCHMARK(pick_a_path)->Arg(2)->Arg(4)->Arg(16);

void striped_tcp_read(benchmark::State& state) {
  constexpr std::size_t size = 16U << 20U;
  const bench::Loopback link{Settings{}.set("transports", "tcp").set("paths", state.range(0))};
  const Region source = link.context.allocate(size);
  const Region target = link.context.allocate(size);
  const RemoteSlice remote = link.context.import_key(source.key());
  for ([[maybe_unused]] auto round : state) link.out.read(target, remote).get();
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(size));
}
BENCHMARK(striped_tcp_read)->Arg(1)->Arg(2)->Arg(4)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace weft::detail

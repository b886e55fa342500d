// Finding out whether a chunk's host memory is pinned. The driver is asked each time, since the program may unpin it.
#include "transports/api/gpu_lane.hpp"

namespace weft::detail {

std::optional<std::uint8_t> gpu_that_reaches(const Chunk& chunk) noexcept {
  if (chunk.location.is_gpu()) return chunk.location.device;
  std::optional<PinnedRange> last;
  bool are_pinned = true;
  const auto look_at = [&](const std::byte* data, std::uint64_t size) {
    if (!are_pinned || (last && last->holds(data, size))) return;
    last = Gpus::get()->find_pinned(data);
    are_pinned = last && last->holds(data, size);
  };
  if (chunk.pages == nullptr) {
    chunk.range.for_each([&](const Segment& segment) { look_at(segment.local, segment.size); });
  } else {
    for (const GridPair& pair : *chunk.pages) {
      for (Counted* region : pair.local.regions)
        look_at(RegionState::of(region)->data(), RegionState::of(region)->size());
    }
  }
  return are_pinned && last ? std::optional{last->device} : std::nullopt;
}

}  // namespace weft::detail

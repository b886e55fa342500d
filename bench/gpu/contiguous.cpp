// It maps an allocation that Weft never sees, so the two cannot disturb each other's mapping.
#include "contiguous.hpp"

#include "cases.hpp"
#include "support/child.hpp"

namespace weft::bench {

const PeerSpare& peer_spare() {
  static const PeerSpare spare = [] {
    const cudaIpcMemHandle_t handle = child::call([] {
      cudaIpcMemHandle_t exported{};
      check(cudaIpcGetMemHandle(&exported, Gpu::get().spare()), "exporting GPU memory");
      return exported;
    });
    void* mapped = nullptr;
    check(cudaIpcOpenMemHandle(&mapped, handle, cudaIpcMemLazyEnablePeerAccess), "mapping the peer's memory");
    return PeerSpare{{child::call([] { return Gpu::get().spare(); }), true}, static_cast<std::byte*>(mapped)};
  }();
  return spare;
}

double contiguous_copy(Direction direction, std::size_t size) {
  const Gpu& gpu = Gpu::get();
  const PeerSpare& theirs = peer_spare();
  const Place mine{gpu.memory(), false};
  const auto copy = [&](std::byte* to, const std::byte* from) {
    return median_seconds_of(bulk_runs, [&] { gpu.copy(to, from, size); });
  };
  if (direction == Direction::put)
    return verified(mine, theirs.place, {.size = size}, [&] { return copy(theirs.mapped, mine.address); });
  return verified(theirs.place, mine, {.size = size}, [&] { return copy(mine.address, theirs.mapped); });
}

}  // namespace weft::bench

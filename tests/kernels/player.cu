// The kernels that play scripts, one for each level.
#include "channels/player.hpp"
#include "kernels/player.hpp"

namespace weft::test {
namespace {

template <class Group>
__global__ void __launch_bounds__(1024) play(const __grid_constant__ Script script) {
  Group group;
  const std::uint32_t block = device::Grid{}.block();
  const std::uint32_t threads = device::Block{}.size();
  const std::uint32_t rank = device::Block{}.rank();
  std::uint32_t team = Group::spans_grid ? 0 : block;
  if constexpr (std::is_same_v<Group, device::Thread>) team = block * threads + rank;
  if constexpr (std::is_same_v<Group, device::Warp>) team = block * ((threads + 31) / 32) + rank / 32;
  Player<Group>{group, script, block, team}.play();
}

}  // namespace

const void* player_for(Level level) {
  if (level == Level::thread) return reinterpret_cast<const void*>(play<device::Thread>);
  if (level == Level::warp) return reinterpret_cast<const void*>(play<device::Warp>);
  if (level == Level::block) return reinterpret_cast<const void*>(play<device::Block>);
  return reinterpret_cast<const void*>(play<device::Grid>);
}

}  // namespace weft::test

// How a kernel posts: who, on which channel, and when it asks for an answer. Host and device code share it.
#pragma once

#include <weft/device/handles.hpp>

#include <cstdint>

namespace weft::apps::perf {

/// The threads that make one call together: a poster.
enum class Level : std::uint8_t { thread, warp, block, grid };
enum class ChannelChoice : std::uint8_t { single, random, per_thread };

struct Posting {
  static constexpr std::uint32_t warp_size = 32;

  Level level = Level::thread;
  ChannelChoice channel_choice = ChannelChoice::single;
  std::uint32_t threads = 1;  ///< In a block.
  std::uint32_t blocks = 1;
  std::uint32_t flow_window = 4;
  std::uint64_t seed = 0;

  /// The global id of the poster that a thread belongs to. The last warp of a block may be a partial one.
  [[nodiscard]] WEFT_ANYWHERE constexpr std::uint32_t poster_of(std::uint32_t block, std::uint32_t thread) const {
    if (level == Level::thread) return block * threads + thread;
    if (level == Level::warp) return block * ((threads + warp_size - 1) / warp_size) + thread / warp_size;
    return level == Level::block ? block : 0;
  }
  [[nodiscard]] constexpr std::uint32_t posters() const { return poster_of(blocks - 1, threads - 1) + 1; }

  /// Weft takes it modulo the number of channels. A draw is a hash, so that all of a poster's threads get the same
  /// one without talking to each other, and a run can be repeated.
  [[nodiscard]] WEFT_ANYWHERE constexpr std::uint32_t channel(std::uint32_t poster, std::uint64_t iteration) const {
    if (channel_choice != ChannelChoice::random) return channel_choice == ChannelChoice::single ? 0 : poster;
    return static_cast<std::uint32_t>(mix(mix(mix(seed) + poster) + iteration) >> 32U);
  }

 private:
  WEFT_ANYWHERE static constexpr std::uint64_t mix(std::uint64_t value) {
    value = (value + 1) * 0x9e3779b97f4a7c15;
    return (value ^ value >> 32U) * 0xd6e8feb86659fd93;
  }
};

/// Counts one poster's posts into windows. Only the last of a window takes a request and goes without delay.
class FlowWindow {
 public:
  WEFT_ANYWHERE constexpr explicit FlowWindow(std::uint32_t size) : size_(size) {}

  /// Call it once for each post. The final post of a run ends its window, full or not.
  WEFT_ANYWHERE constexpr bool ends_with_next(bool is_final) {
    if (++posts_ < size_ && !is_final) return false;
    posts_ = 0;
    return true;
  }

 private:
  std::uint32_t size_;
  std::uint32_t posts_ = 0;
};

}  // namespace weft::apps::perf

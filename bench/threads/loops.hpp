// The loops of 8-byte operations that the parts share.
#pragma once

#include "threads/side.hpp"

namespace weft::bench {

/// In a stream, operation i moves word i of this side's region to word i of the child's, so each can be checked.
inline constexpr std::size_t stream_length = std::size_t{1} << 18U, window = 1024;
inline constexpr Setup stream_setup{.size = stream_length * sizeof(std::uint64_t)};
inline constexpr Tag word_tag{1}, ping_tag{2};

inline std::span<std::byte> word(std::byte* words, std::size_t index) {
  return {words + index * sizeof(std::uint64_t), sizeof(std::uint64_t)};
}
/// Made ahead, so that a loop only posts them.
std::vector<RemoteSlice> remote_words(const Side& near);

/// Keeps a window of `post(i)` in flight, and passes each future to `finish` when its place is needed.
void stream(const auto& post, const auto& finish) {
  std::vector<decltype(post(0))> futures(window);
  for (std::size_t i = 0; i < stream_length + window; ++i) {
    auto& future = futures[i % window];
    if (i >= window) finish(future);
    if (i < stream_length) future = post(i);
  }
}

/// Each returns when all has reached the child.
void put_words(const Side& near, std::span<const RemoteSlice> targets);
void send_words(const Side& near);
/// The seconds that `work` takes while the child only waits, so that its worker can hand over memory to map.
double seconds_with_idle_child(const Side& near, const std::function<void()>& work);
/// The seconds that `work` takes to move new content, which is then checked. It puts the words, or sends them.
double seconds_to_put(const Side& near, const std::function<void()>& work);
double seconds_to_send(const Side& near, const std::function<void()>& work);

/// One round trip, with a number that is not 0.
void ping(const Side& near, std::uint64_t number);
/// Runs `work` while the child answers pings.
void while_answering(const Side& near, const std::function<void()>& work);

/// In the child: has a handler answer `active_ping`.
void answer_active_pings();
void active_ping(const Side& near);
/// Times `operation` so many times, 100 us apart. Back to back, most would fall between two steps of other work.
std::vector<double> paced_times_us(const Side& near, int count, const std::function<void()>& operation);

}  // namespace weft::bench

// Drives lanes without a worker: an event loop, and a sink that records what a lane reports.
#pragma once

#include <gtest/gtest.h>

#include <weft/settings.hpp>

#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"

namespace weft::detail {

inline std::string text_in(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

class RecordingSink final : public LaneSink {
 public:
  struct ChunkEnd {
    const Chunk* chunk;
    std::uint32_t path;
    ChunkStatus status;
  };

  std::vector<std::string> frames;
  std::vector<ChunkEnd> completions;
  std::vector<std::string> fallbacks;
  std::vector<std::string> lost_paths;
  std::uint64_t sent_mark = 0;
  unsigned rooms = 0;
  Error loss;
  bool is_closed = false;
  std::function<void()> work = [] {};  ///< Runs for each frame, and each offer of room.

 private:
  bool on_frame(Bytes frame) override {
    frames.push_back(text_in(frame));
    work();
    return true;
  }
  void on_room() override {
    ++rooms;
    work();
  }
  void on_sent(std::uint64_t mark) override { sent_mark = mark; }
  void on_chunk(Chunk& chunk, ChunkStatus status) override { completions.push_back({&chunk, chunk.path, status}); }
  void on_change() override {}
  void on_path_lost(const std::string& reason) override { lost_paths.push_back(reason); }
  void on_fallback(const std::string& reason) override { fallbacks.push_back(reason); }
  void on_lost(const Error& cause) override {
    EXPECT_FALSE(loss) << "the loss was reported twice";
    loss = cause;
  }
  void on_closed() override { EXPECT_FALSE(std::exchange(is_closed, true)) << "the lane closed twice"; }
};

class LaneFixture : public ::testing::Test {
 protected:
  /// Turns the loop until `is_done`. False if that takes so long that it will never happen.
  template <class Condition>
  bool run_until(Condition is_done) {
    for (const Clock::time_point limit = time_after(std::chrono::seconds{30}); !is_done();) {
      if (Clock::now() > limit) return false;
      if (!loop.turn()) loop.sleep(time_after(std::chrono::milliseconds{1}));
    }
    return true;
  }

  /// Returns the mark that `commit` gave.
  static std::uint64_t send_frame(Lane& lane, std::string_view text) {
    std::byte* room = lane.frames()->reserve(text.size());
    if (room == nullptr) throw std::logic_error{"the lane is busy"};
    put_bytes(room, std::as_bytes(std::span{text}));
    return lane.frames()->commit(Urgency::now);
  }

  EventLoop loop;
  std::shared_ptr<Domain> domain = std::make_shared<Domain>();
  Config config = resolve_config(Settings{});
  HintTable hints;
  Environment environment{loop, *domain, config, hints};
};

}  // namespace weft::detail

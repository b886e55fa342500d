// The one way from a peer's protocol actors into its message lane. It waits out a busy lane on their behalf.
//
// Control frames go first and need no credit. Then each source of frames gets its turn.
#pragma once

#include <algorithm>
#include <array>

#include "actors/wire/frame_queue.hpp"
#include "actors/wire/frames.hpp"
#include "actors/wire/store_judge.hpp"
#include "engine/runtime/event_loop.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {

class Outbox final : Poller {
 public:
  class Source {
   public:
    /// Sends a bounded amount. Says whether it has more that it could send on the next turn.
    virtual bool pump() = 0;

   protected:
    ~Source() = default;
  };

  /// `on_drained` is called when control frames that had to wait have all gone, and `on_unread`, at the end of the
  /// turn, when more than `most_replies` wait.
  Outbox(EventLoop& loop, Lane& lane, std::array<Source*, 3> sources, Callback on_drained, Callback on_unread) noexcept
      : Poller(loop),
        lane_(lane.frames()),
        capabilities_(lane.capabilities()),
        sources_(sources),
        on_drained_(on_drained),
        unread_(on_unread) {}
  ~Outbox() { close(); }

  /// Never fails, and keeps its order with other control frames.
  template <class Frame>
  void send(const Frame& frame, Urgency urgency = Urgency::now) {
    if (std::byte* room = reserve(sizeof frame)) {
      std::memcpy(room, &frame, sizeof frame);
      lane_->commit(urgency);
    } else {
      keep(bytes_of(frame));
    }
  }

  void send_block(const Block& frame) {
    if (std::byte* room = reserve(frame.size())) {
      put_bytes(room, frame.bytes());
      lane_->commit(Urgency::now);
    } else {
      keep(frame.bytes());
    }
  }

  /// Ahead of a frame that names the window.
  void announce(const Handle& window) {
    if (is_free()) lane_->announce(window);
  }

  /// For sources. After null, `pump` is called when there is room again.
  std::byte* reserve(std::size_t size) { return is_free() ? lane_->reserve(size) : nullptr; }
  std::uint64_t commit(Urgency urgency) { return lane_->commit(urgency); }
  /// Between the two, for a frame with `bytes` of payload in `pieces`: calls `write` with the style for its copies.
  template <class Write>
  void write_packed(std::uint64_t bytes, std::uint64_t pieces, Write write) {
    const bool is_judged = bytes >= std::max(StoreJudge::least_frame, pieces * StoreJudge::least_piece) &&
                           capabilities_.has_shared_frames && can_stream();
    const CopyStyle style{.is_streaming = is_judged && judge_.wants_streaming()};
    const bool is_timed = is_judged && judge_.wants_cost();
    const std::uint64_t began = is_timed ? ticks() : 0;
    write(style);
    if (style.is_streaming) finish_streaming();
    if (is_judged) judge_.on_written(is_timed ? static_cast<float>(ticks() - began) / static_cast<float>(bytes) : 0);
  }
  /// Has the sources pumped on the next turn.
  void pump_soon() {
    is_wanted_ = lane_ != nullptr;
    if (is_wanted_) activate();
  }

  /// Only while it is free.
  [[nodiscard]] std::size_t max_frame() const noexcept { return capabilities_.max_frame; }
  [[nodiscard]] bool has_backlog() const noexcept { return !backlog_.empty(); }
  [[nodiscard]] bool is_free() const noexcept { return backlog_.empty() && lane_ != nullptr; }
  void on_room() { pump_soon(); }
  /// From now on, frames go nowhere.
  void close() noexcept {
    lane_ = nullptr;
    backlog_.clear();
    park();
  }

  /// Requests need no credit, so this is what bounds the memory of a peer that asks and never reads.
  std::size_t most_replies = max_unanswered;

 private:
  [[gnu::noinline]] void keep(Bytes frame) {
    if (lane_ == nullptr) return;
    backlog_.push(frame);
    if (is_reply(static_cast<FrameKind>(frame[0])) && ++replies_ > most_replies) loop().defer(unread_);
  }

  bool poll() override {
    is_wanted_ = false;
    if (!backlog_.empty()) send_backlog();
    // Whichever goes first may use up the room, so they take turns at that.
    std::rotate(sources_.begin(), sources_.begin() + 1, sources_.end());
    for (Source* source : sources_) {
      if (is_free() && source->pump()) is_wanted_ = true;
    }
    if (!is_wanted_) park();
    return true;
  }

  void send_backlog() {
    while (!backlog_.empty()) {
      const Bytes frame = backlog_.front();
      std::byte* room = lane_->reserve(frame.size());
      if (room == nullptr) return;
      put_bytes(room, frame);
      lane_->commit(Urgency::now);
      if (is_reply(static_cast<FrameKind>(frame[0]))) --replies_;
      backlog_.pop();
    }
    on_drained_();
  }

  /// Only sources with more to send keep it in the loop, so it is never idle there.
  WakeUp arm() override { return WakeUp::racy; }

  FrameChannel* lane_;
  const Capabilities& capabilities_;
  bool is_wanted_ = false;
  FrameQueue backlog_;
  std::size_t replies_ = 0;  // In the backlog.
  std::array<Source*, 3> sources_;
  Callback on_drained_;
  Deferred unread_;
  StoreJudge judge_;
};

}  // namespace weft::detail

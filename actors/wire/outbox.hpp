// Sends the frames of all of a peer's protocols, and waits out a busy lane on their behalf.
//
// Control frames never fail: they wait in a backlog, which goes first. Frames with bulk data are written straight into
// the lane by a `Source`, which is asked again when there is room.
#pragma once

#include <bit>
#include <deque>

#include "actors/wire/frames.hpp"
#include "actors/wire/store_selector.hpp"
#include "engine/runtime/event_loop.hpp"
#include "engine/support/fork.hpp"

namespace weft::detail {

class Outbox final : Poller {
 public:
  class Source : public Link<Source> {
   public:
    /// Sends a bounded amount, and says whether there is more that could go on the next turn.
    virtual bool pump() = 0;

   protected:
    explicit Source(Outbox& outbox) noexcept { outbox.sources_.push_back(*this); }
    ~Source() = default;
  };

  /// `on_drained` is called when the backlog has emptied. `on_overrun` is called at the end of a turn in which more
  /// than `most_replies` replies were in the backlog.
  Outbox(EventLoop& loop, Lane& lane, Callback on_drained, Callback on_overrun)
      : Poller(loop),
        lane_(lane.frames()),
        capabilities_(&lane.capabilities()),
        on_drained_(on_drained),
        overrun_(on_overrun) {}

  /// Sends a control frame, in order with all others.
  template <class Frame>
  void send(const Frame& frame, Urgency urgency = Urgency::now) {
    send_bytes(bytes_of(frame), urgency);
  }
  void send_bytes(Bytes frame, Urgency urgency = Urgency::now) {
    std::byte* room = reserve(frame.size());
    if (room == nullptr) return add_to_backlog(frame);
    put_bytes(room, frame);
    lane_->commit(urgency);
  }

  /// Tells the lane that the next frame names this window.
  void announce(const Handle& window) {
    if (is_free()) lane_->announce(window);
  }

  /// Room for a source's frame, which `commit` sends. After null, the sources are pumped when there is room again.
  std::byte* reserve(std::size_t size) { return is_free() ? lane_->reserve(size) : nullptr; }
  std::uint64_t commit(Urgency urgency) { return lane_->commit(urgency); }
  /// Fills a reserved frame with `bytes` of payload in `pieces`, by calling `write` with the style for its copies.
  template <class Write>
  void write_packed(std::uint64_t bytes, std::uint64_t pieces, Write write) {
    const bool has_choice = bytes >= std::max(StoreSelector::least_frame, pieces * StoreSelector::least_piece) &&
                            capabilities_->has_shared_frames && can_stream();
    const CopyStyle style{.is_streaming = has_choice && stores_.wants_streaming()};
    const bool is_timed = has_choice && stores_.wants_cost();
    const std::uint64_t began = is_timed ? rough_time_ns() : 0;
    write(style);
    if (style.is_streaming) finish_streaming();
    if (has_choice)
      stores_.on_written(is_timed ? static_cast<float>(rough_time_ns() - began) / static_cast<float>(bytes) : 0);
  }
  /// Reserves, fills and commits a short eager frame in one call, if the lane offers that.
  [[gnu::always_inline]] bool try_send_short(const Eager& head, Bytes header, Bytes payload) noexcept {
    return header.size() + payload.size() <= FrameChannel::max_short_bytes && is_free() &&
           lane_->try_send_short(
               std::bit_cast<FrameChannel::ShortHead>(head), header.data(), payload.data(),
               {static_cast<std::uint32_t>(header.size()), static_cast<std::uint32_t>(payload.size())});
  }
  /// Has the sources pumped on the next turn.
  void pump_soon() {
    has_more_ = state_ != State::closed;
    if (has_more_) activate();
  }

  [[nodiscard]] FrameChannel& lane() const noexcept { return *lane_; }
  [[nodiscard]] const Capabilities& capabilities() const noexcept { return *capabilities_; }
  [[nodiscard]] bool is_free() const noexcept { return state_ == State::free; }
  /// Drops the backlog, and all later frames.
  void close() noexcept {
    state_ = State::closed;
    backlog_.clear();
    park();
  }
  /// The lane is about to be destroyed. The peer's messages may outlast it, and from now on see one that can do
  /// nothing.
  void release_lane() noexcept {
    static constinit NoChannel no_channel;
    close();
    lane_ = &no_channel;
    capabilities_ = &made_once([] { return Capabilities{}; });
  }

  /// Requests need no credit, so this limit is what bounds the memory taken by a peer that asks and never reads.
  std::size_t most_replies = max_unanswered;

 private:
  enum class State : std::uint8_t { free, backlogged, closed };
  struct NoChannel final : FrameChannel {
    std::byte* reserve(std::size_t /*size*/) override { return nullptr; }
    std::uint64_t commit(Urgency /*urgency*/) override { return 0; }
  };
  using FrameSize = std::uint32_t;
  static constexpr int size_bytes = sizeof(FrameSize);

  [[gnu::noinline]] void add_to_backlog(Bytes frame) {
    if (state_ == State::closed) return;
    const auto size = static_cast<FrameSize>(frame.size());
    backlog_.resize(backlog_.size() + size_bytes + size);  // The one step that can fail.
    std::copy(frame.begin(), frame.end(), std::ranges::copy(bytes_of(size), backlog_.end() - size - size_bytes).out);
    state_ = State::backlogged;
    if (is_reply(static_cast<FrameKind>(frame[0])) && ++replies_ > most_replies) loop().defer(overrun_);
  }

  bool poll() override {
    has_more_ = false;
    if (state_ == State::backlogged) send_backlog();
    // The first source may use up the room, so the sources take turns at being first.
    if (Source* first = pop_front(sources_)) sources_.push_back(*first);
    for (Source& source : sources_) {
      if (is_free() && source.pump()) has_more_ = true;
    }
    if (!has_more_) park();
    return true;
  }

  void send_backlog() {
    while (!backlog_.empty()) {
      FrameSize size = 0;
      std::copy_n(backlog_.begin(), size_bytes, reinterpret_cast<std::byte*>(&size));
      std::byte* room = lane_->reserve(size);
      if (room == nullptr) return;
      const auto frame = backlog_.begin() + size_bytes;
      if (is_reply(static_cast<FrameKind>(*frame))) --replies_;
      std::copy_n(frame, size, room);
      backlog_.erase(backlog_.begin(), frame + size);
      lane_->commit(Urgency::now);
    }
    state_ = State::free;
    on_drained_();
  }

  /// The outbox parks itself when it has no work, so the loop never finds it idle.
  WakeUp arm() override { return WakeUp::racy; }

  FrameChannel* lane_;
  const Capabilities* capabilities_;
  State state_ = State::free;
  bool has_more_ = false;
  std::deque<std::byte, PoolAllocator<std::byte>> backlog_;  // Frames, each behind its size.
  std::size_t replies_ = 0;                                  // In the backlog.
  List<Source> sources_;
  Callback on_drained_;
  Deferred overrun_;
  StoreSelector stores_;
};

}  // namespace weft::detail

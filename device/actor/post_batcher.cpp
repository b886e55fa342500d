// Handing batches to the scatter-gather actor.
#include "device/actor/post_batcher.hpp"

#include "actors/rma/put_read.hpp"
#include "actors/rma/segment_list.hpp"
#include "actors/worker/peer.hpp"

namespace weft::detail::cuda {
namespace {

using device::Status;

/// How long operations that were posted without `no_delay` wait for company.
constexpr std::chrono::microseconds gathering{10};
constexpr std::chrono::milliseconds standstill{100};

}  // namespace

Status status_for(const Error& cause) noexcept {
  switch (code_of(cause)) {
    case Errc::peer_lost:
    case Errc::protocol_error:
      return Status::peer_lost;
    case Errc::closed:
      return Status::closed;
    case Errc::stale_key:
      return Status::stale_key;
    case Errc::revoked:
      return Status::revoked;
    case Errc::timed_out:
      return Status::timed_out;
    default:
      return Status::failed;
  }
}

void announce(std::uint64_t& peer_status, Status status) noexcept {
  const std::atomic_ref word{peer_status};
  if (word == 0) word = static_cast<std::uint64_t>(status);
}

Peer* PostBatcher::peer() const noexcept { return Peer::of(peer_); }

bool PostBatcher::advance(Clock::time_point now, std::chrono::nanoseconds timeout) {
  // The time that this worker stood still is not the peer's fault.
  if (now - looked_at_ > standstill) sent_at_ = now;
  looked_at_ = now;
  const bool has_moved = started_ != finished_ && collect(now, timeout);
  if (!filling_ || filling_->empty()) return has_moved;
  if (filling_since_ == Clock::time_point{}) filling_since_ = now;
  if (started_ != finished_ || (!is_hurried_ && now - filling_since_ < gathering)) return has_moved;
  send(now);
  collect(now, timeout);
  return true;
}

void PostBatcher::send(Clock::time_point now) {
  std::swap(filling_, flying_);
  ++started_;
  is_hurried_ = false;
  filling_since_ = {};
  sent_at_ = now;
  next_addition_ = 0;
  if (refusal_) return lose(refusal_);

  Peer& to = *peer();
  SegmentList writes{Direction::write, to.domain, to.context};
  PoolVector<Segment> segments;
  segments.reserve(most_segments_);
  PoolVector<SegmentList::PostedRun> runs;
  flying_->list_writes(segments, [&](std::uint32_t key, std::size_t first, std::uint64_t bytes) {
    runs.push_back({key_state(key), first, bytes});
  });
  most_segments_ = std::max(segments.size(), most_segments_ / 2);
  writes.assign_posted(std::move(segments), runs);
  if (writes.segment_count() == 0) return;
  const auto additions = flying_->additions();
  const Signal first = additions.empty() ? Signal{} : signal_for(additions.front());
  next_addition_ = 1;
  futures_.push_back(
      start_rma({to, to.rma(), Direction::write, first, Completion::visible_at_target}, std::move(writes)));
}

Signal PostBatcher::signal_for(const Batch::Addition& addition) const {
  return Signal::add(keys[addition.key].slice(addition.offset, sizeof addition.amount), addition.amount);
}

/// The target applies those for one kind of memory in their order, but a GPU's later than the host's.
void PostBatcher::send_additions() {
  const auto additions = flying_->additions();
  const auto location = [&](std::size_t index) { return key_state(additions[index].key)->location; };
  const Location first = location(next_addition_);
  for (Peer& to = *peer(); next_addition_ < additions.size() && location(next_addition_).mixes_with(first);
       ++next_addition_) {
    SegmentList nothing{Direction::write, to.domain, to.context};
    nothing.assign_posted({}, {});
    futures_.push_back(start_rma(
        {to, to.rma(), Direction::write, signal_for(additions[next_addition_]), Completion::visible_at_target},
        std::move(nothing)));
  }
}

const RemoteState* PostBatcher::key_state(std::uint32_t key) const noexcept {
  return RemoteState::of(Internals::state(keys[key]).get());
}

bool PostBatcher::collect(Clock::time_point now, std::chrono::nanoseconds timeout) {
  for (;;) {
    for (; !futures_.empty() && futures_.back().ready(); futures_.pop_back()) {
      if (const Result<void> result = futures_.back().result(); !result) lose(result.failure());
    }
    if (!futures_.empty()) {
      if (loss_ || now - sent_at_ < timeout) return false;
      lose(make_error(Errc::timed_out, peer()->name, " took no operation from a channel within WEFT_CHANNEL_TIMEOUT"));
      for (Future<void>& future : futures_) future.cancel();
      return true;
    }
    if (next_addition_ >= flying_->additions().size() || loss_) break;
    sent_at_ = now;
    send_additions();
  }
  flying_->clear();
  ++finished_;
  return true;
}

void PostBatcher::refuse(const Error& cause) {
  if (!refusal_) refusal_ = cause;
  announce(mine_.refusal, status_for(cause));
  announce(whole_.refusal, status_for(cause));
}

void PostBatcher::lose(const Error& cause) {
  if (!loss_) loss_ = cause;
  refuse(cause);
  announce(mine_.loss, status_for(cause));
  announce(whole_.loss, status_for(cause));
}

void PostBatcher::abandon(const Error& cause) {
  if (is_idle()) {
    refuse(cause);
  } else {
    lose(cause);
  }
  for (Future<void>& future : futures_) future.then([keep = flying_](const Result<void>& /*any*/) {});
  futures_.clear();
  filling_ = flying_ = nullptr;
  finished_ = started_ = filling_number();
  peer_ = {};
}

}  // namespace weft::detail::cuda

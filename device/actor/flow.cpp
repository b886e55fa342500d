// Handing batches to the scatter-gather actor.
#include "device/actor/flow.hpp"

#include "actors/peer/peer.hpp"
#include "actors/sgl_put/scatter_gather.hpp"
#include "actors/transfer/segment_list.hpp"

namespace weft::detail::cuda {
namespace {

using device::Status;

/// How long operations that were posted without `no_delay` wait for company.
constexpr std::chrono::microseconds gathering{10};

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

void announce(std::uint64_t& verdict, Status status) noexcept {
  const std::atomic_ref word{verdict};
  if (word == 0) word = static_cast<std::uint64_t>(status);
}

Peer* Flow::peer() const noexcept { return Internals::peer(peer_).get(); }

bool Flow::advance(Clock::time_point now, std::chrono::nanoseconds timeout) {
  const bool has_moved = started_ != finished_ && collect(now, timeout);
  if (!filling_ || filling_->empty()) return has_moved;
  if (filling_since_ == Clock::time_point{}) filling_since_ = now;
  if (started_ != finished_ || (!is_hurried_ && now - filling_since_ < gathering)) return has_moved;
  send(now);
  collect(now, timeout);
  return true;
}

void Flow::send(Clock::time_point now) {
  std::swap(filling_, flying_);
  ++started_;
  is_hurried_ = false;
  filling_since_ = {};
  sent_at_ = now;
  if (refusal_) return lose(refusal_);

  Peer& to = *peer();
  SegmentList writes{Direction::write, to.domain, to.context};
  PoolVector<Segment> segments;
  segments.reserve(most_segments_);
  PoolVector<SegmentList::PostedRun> runs;
  std::size_t last_key = SIZE_MAX;
  flying_->for_each_write([&](std::uint32_t key, const Segment& segment) {
    const bool is_new = std::exchange(last_key, key) != key;
    if (is_new) runs.push_back({RemoteState::of(Internals::state(keys[key]).get()), segments.size(), 0});
    if (is_new || !segments.back().try_append(segment)) segments.push_back(segment);
    runs.back().bytes += segment.size;
  });
  most_segments_ = std::max(segments.size(), most_segments_ / 2);
  writes.assign_posted(std::move(segments), runs);
  if (writes.segment_count() == 0) return send_additions(0);
  const auto additions = flying_->additions();
  const Signal first = additions.empty() ? Signal{} : signal_for(additions.front());
  has_more_additions_ = additions.size() > 1;
  futures_.push_back(scatter_gather({to, Direction::write, first, Completion::visible_at_target}, std::move(writes)));
}

Signal Flow::signal_for(const Batch::Addition& addition) const {
  return Signal::add(keys[addition.key].slice(addition.offset, sizeof addition.amount), addition.amount);
}

void Flow::send_additions(std::size_t first) {
  for (const Batch::Addition& addition : flying_->additions().subspan(first))
    futures_.push_back(peer_.put(std::span<const Element>{}, signal_for(addition), Completion::visible_at_target));
}

bool Flow::collect(Clock::time_point now, std::chrono::nanoseconds timeout) {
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
    if (!std::exchange(has_more_additions_, false) || loss_) break;
    send_additions(1);
  }
  flying_->clear();
  ++finished_;
  return true;
}

void Flow::refuse(const Error& cause) {
  if (!refusal_) refusal_ = cause;
  announce(mine_.refusal, status_for(cause));
  announce(whole_.refusal, status_for(cause));
}

void Flow::lose(const Error& cause) {
  if (!loss_) loss_ = cause;
  refuse(cause);
  announce(mine_.loss, status_for(cause));
  announce(whole_.loss, status_for(cause));
}

void Flow::abandon(const Error& cause) {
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

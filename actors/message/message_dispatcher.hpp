// The receiving state that all the peers of one worker share: the matchers, and the active-message handlers.
#pragma once

#include "actors/message/active_messages.hpp"
#include "actors/message/matcher.hpp"

namespace weft::detail {

class MessageDispatcher : Immovable {
 public:
  MessageDispatcher(Executor& its_executor, Domain& its_domain, const Config& config, Tracer* tracer) noexcept
      : executor(its_executor),
        domain(its_domain),
        active_messages(its_executor.loop(), config),
        metrics(tracer, {}, 0) {}

  // These never change, so any thread may read them. They share no cache line with what the worker writes.
  alignas(cache_line) Executor& executor;
  Domain& domain;

  alignas(cache_line) Matcher tags;
  Matcher notes;
  ActiveMessages active_messages;
  /// Times the receives, and counts those that fail with no peer to blame.
  PeerMetrics metrics;

  /// Where a new receive looks for a frame: at the source that it names, or else at the last sender. It may be null.
  [[nodiscard]] Inbox* likely_sender(const TagFilter& filter) const noexcept {
    return filter.source != nullptr ? filter.source : last_sender_;
  }
  void on_tagged_frame(Inbox& sender) noexcept {
    last_sender_ = &sender;
    immediate_budget_ = 2 * mib;
  }
  /// Receives that finish inside their calls never turn the loop, and so would starve the other peers. This allows
  /// them some tenths of a millisecond's worth of messages after each frame that the loop has delivered.
  [[nodiscard]] bool has_immediate_budget() const noexcept { return immediate_budget_ > 0; }
  void count_immediate(std::uint64_t tag, std::size_t size) noexcept {
    tags.on_match(tag);
    constexpr std::int64_t bytes_per_message = 256;
    immediate_budget_ -= static_cast<std::int64_t>(size) + bytes_per_message;
  }

  /// A buffer is often cold, and a reply cannot leave before the stores to it have ended. So it is fetched while its
  /// receive waits, as far as the last message reached.
  void warm(const LocalBytes& buffer) const noexcept {
    constexpr std::size_t most = 8 * kib;
    prefetch_to_write({buffer.data, std::min<std::size_t>({buffer.size, last_size_, most})});
  }
  void on_copied(std::size_t size) noexcept { last_size_ = size; }

  /// Call it before an empty inbox is destroyed.
  void forget(const Inbox& inbox) {
    if (last_sender_ == &inbox) last_sender_ = nullptr;
  }
  /// Drops the handlers, and fails the receives from any source, and all later ones, with `cause`.
  void stop(const Error& cause) {
    stop_cause_ = cause;
    active_messages.stop();
    tags.from_any.give_up(cause);
    notes.from_any.give_up(cause);
  }
  /// Empty until `stop`.
  [[nodiscard]] const Error& stop_cause() const noexcept { return stop_cause_; }

 private:
  Inbox* last_sender_ = nullptr;
  std::int64_t immediate_budget_ = 0;
  std::size_t last_size_ = 0;
  Error stop_cause_;
};

}  // namespace weft::detail

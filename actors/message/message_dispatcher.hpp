// The receiving state that all the peers of one worker share: the matchers, and the active-message handlers.
#pragma once

#include "actors/message/active_messages.hpp"
#include "actors/message/matcher.hpp"

namespace weft::detail {

class MessageDispatcher : Immovable {
 public:
  MessageDispatcher(Executor& its_executor, Domain& its_domain, const Config& config, Tracer* tracer) noexcept
      : executor(its_executor), domain(its_domain), active_messages_(config), metrics_(tracer, {}, 0) {}

  // These never change, so any thread may read them. They share no cache line with what the worker writes.
  alignas(cache_line) Executor& executor;
  Domain& domain;

  [[nodiscard]] Matcher& tags() noexcept { return tags_; }
  [[nodiscard]] Matcher& notes() noexcept { return notes_; }
  [[nodiscard]] ActiveMessages& active_messages() noexcept { return active_messages_; }
  /// Times the receives, and counts those that fail with no peer to blame.
  [[nodiscard]] PeerMetrics& metrics() noexcept { return metrics_; }
  [[nodiscard]] const PeerMetrics& metrics() const noexcept { return metrics_; }

  /// Hands a message to the receive or the handler that it is for, or queues it.
  void offer(InboundMessage& message) {
    if (message.space == Space::active) return active_messages_.offer(message);
    (message.space == Space::tag ? tags_ : notes_).offer(message);
  }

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
  void count_immediate(std::size_t size) noexcept {
    tags_.count_match();
    constexpr std::int64_t bytes_per_message = 256;
    immediate_budget_ -= static_cast<std::int64_t>(size) + bytes_per_message;
  }

  /// Call it before an empty inbox is destroyed.
  void forget(const Inbox& inbox) {
    active_messages_.forget(inbox);
    if (last_sender_ == &inbox) last_sender_ = nullptr;
  }
  /// Drops the handlers, and fails all receives, present and future, with `cause`.
  void stop(const Error& cause) {
    stop_cause_ = cause;
    active_messages_.stop();
    tags_.give_up(nullptr, cause);
    notes_.give_up(nullptr, cause);
  }
  /// Empty until `stop`.
  [[nodiscard]] const Error& stop_cause() const noexcept { return stop_cause_; }

 private:
  alignas(cache_line) Inbox* last_sender_ = nullptr;
  std::int64_t immediate_budget_ = 0;
  Error stop_cause_;
  Matcher tags_;
  Matcher notes_;
  ActiveMessages active_messages_;
  PeerMetrics metrics_;
};

}  // namespace weft::detail

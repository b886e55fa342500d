// One worker's part of a trace. An operation is a pair of async events, which may overlap others and may lack its end.
//
// Events are written as they happen while they are few, so a crash loses none. A flood is gathered into larger writes.
//
// Under a profiler an operation is also a range. That is named as it starts, so it starts once the operation knows its
// peer, size and lane. One that ends before, or inside its call, starts and ends at once.
#pragma once

#include <map>
#include <memory>

#include "actors/metrics/trace_file.hpp"
#include "engine/observe/profiler.hpp"
#include "engine/runtime/event_loop.hpp"

namespace weft::detail {

class Tracer : Immovable {
 public:
  /// An operation's peer and size. They go into its first event if they are known by then, and otherwise into its last.
  struct Subject {
    std::string_view peer;
    std::uint64_t endpoint_id;
    std::uint64_t size;
  };
  struct Labels {
    std::string_view lane;
    std::string_view protocol;
    std::string_view route;
  };

  /// Null if there is neither a file nor a profiler.
  static std::unique_ptr<Tracer> make(TraceFile* file, EventLoop& loop);
  Tracer(TraceFile* file, bool has_ranges, EventLoop& loop);

  [[nodiscard]] bool is_on() const noexcept { return has_file() || has_ranges_; }
  [[nodiscard]] bool has_file() const noexcept { return file_ != nullptr; }
  [[nodiscard]] bool has_ranges() const noexcept { return has_ranges_; }
  /// The current time, made unique, because an operation's start is also its id in the trace.
  Clock::time_point new_start() noexcept;
  void begin(const char* kind, Clock::time_point began, const Subject* subject);
  void end(const char* kind, Clock::time_point began, Clock::time_point ended, const Subject* subject,
           const Labels& labels, const Error& failure);
  /// Does nothing if the operation that began then has its range already.
  void start_range(Clock::time_point began, const std::string& name, std::uint64_t size) {
    ranges_.try_emplace(began, name, size);
  }
  /// False if it has none.
  bool end_range(Clock::time_point began) noexcept { return ranges_.erase(began) != 0; }
  /// Writes each later event at once, because the loop, whose timer writes gathered events, is about to end.
  void stop_gathering();

 private:
  void open_event(const char* phase, const char* kind, Clock::time_point began, Clock::time_point when,
                  const Subject* subject);
  void add_text(std::string_view name, std::string_view value);
  void close_event(Clock::time_point when);
  void flush();

  TraceFile* file_;  // Null once it is full.
  EventLoop* loop_;
  unsigned worker_number_;
  bool has_ranges_;
  std::map<Clock::time_point, ProfilerRange> ranges_;
  std::string events_;
  Clock::time_point last_start_;
  Clock::time_point writes_paid_until_;
  Timer timer_{Callback::to<&Tracer::flush>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail

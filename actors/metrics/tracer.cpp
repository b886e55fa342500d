// Writing events as JSON, and deciding when they go to the file.
#include "actors/metrics/tracer.hpp"

#include <algorithm>

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// Each write by itself is charged this much time, of which a worker may owe `most_write_debt`: a burst of 1,000
/// events, and then 10,000 a second.
constexpr std::chrono::microseconds write_charge{100};
constexpr std::chrono::milliseconds most_write_debt{100};
constexpr std::chrono::milliseconds longest_gathering{10};
constexpr std::size_t most_gathered = 32 * kib;

constinit std::atomic<unsigned> traced_workers{0};

template <class... Parts>
void append_all(std::string& json, const Parts&... parts) {
  (append(json, parts), ...);
}

std::int64_t nanoseconds_of(Clock::time_point time) noexcept {
  return std::chrono::nanoseconds{time.time_since_epoch()}.count();
}

}  // namespace

std::unique_ptr<Tracer> Tracer::make(TraceFile* file, EventLoop& loop) {
  const bool has_ranges = is_profiled();
  return file != nullptr || has_ranges ? std::make_unique<Tracer>(file, has_ranges, loop) : nullptr;
}

Tracer::Tracer(TraceFile* file, bool has_ranges, EventLoop& loop)
    : file_(file), loop_(&loop), worker_number_(++traced_workers), has_ranges_(has_ranges) {
  if (file == nullptr) return;
  file->keep();
  events_.reserve(most_gathered + kib);
}

Clock::time_point Tracer::new_start() noexcept {
  return last_start_ = std::max(Clock::now(), last_start_ + std::chrono::nanoseconds{1});
}

void Tracer::begin(const char* kind, Clock::time_point began, const Subject* subject) {
  open_event("b", kind, began, began, subject);
  append_all(events_, R"("worker":)", worker_number_);
  close_event(began);
}

void Tracer::end(const char* kind, Clock::time_point began, Clock::time_point ended, const Subject* subject,
                 const Labels& labels, const Error& failure) {
  open_event("e", kind, began, std::max(began, ended), subject);
  add_text("lane", labels.lane);
  add_text("protocol", labels.protocol);
  add_text("route", labels.route);
  if (failure) add_text("error", failure.message());
  add_text("outcome", failure ? failure.code().message() : "ok");
  events_.pop_back();
  close_event(ended);
}

void Tracer::open_event(const char* phase, const char* kind, Clock::time_point began, Clock::time_point when,
                        const Subject* subject) {
  append_all(events_, ",\n", R"({"ph":")", phase, R"(","cat":"weft","name":")", kind, R"(","pid":)", file_->process(),
             R"(,"tid":)", file_->process(), R"(,"id2":{"local":")", worker_number_, "-", nanoseconds_of(began),
             R"("},"ts":)", nanoseconds_of(when));
  events_.insert(events_.size() - 3, 1, '.');  // Microseconds.
  events_ += R"(,"args":{)";
  if (subject == nullptr) return;
  add_text("peer", subject->peer);
  append_all(events_, R"("endpoint":)", subject->endpoint_id, R"(,"size":)", subject->size, ",");
}

void Tracer::add_text(std::string_view name, std::string_view value) {
  events_.append("\"").append(name).append("\":");
  append_json_string(events_, value);
  events_ += ',';
}

void Tracer::close_event(Clock::time_point when) {
  events_ += "}}";
  if (writes_paid_until_ < when + most_write_debt) {
    writes_paid_until_ = std::max(writes_paid_until_, when) + write_charge;
    return flush();
  }
  if (loop_ == nullptr || events_.size() >= most_gathered) return flush();
  if (!timer_.is_set()) loop_->set(timer_, longest_gathering);
}

void Tracer::flush() {
  timer_.cancel();
  if (!events_.empty() && !file_->append(events_)) file_ = nullptr;
  events_.clear();
}

void Tracer::stop_gathering() {
  loop_ = nullptr;
  flush();
}

}  // namespace weft::detail

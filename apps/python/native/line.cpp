// Taking turns by ticket, and leaving before one's turn.
#include "line.hpp"

#include <algorithm>
#include <thread>

namespace weft::python {

class Line::Turn final : public detail::State<void> {
 public:
  Turn(std::shared_ptr<Line> line, std::uint64_t ticket) : line_(std::move(line)), ticket_(ticket) {}

  void interrupt(Errc reason, detail::Clock::time_point when) override { line_->give_up(ticket_, reason, when); }
  detail::Executor* driver() noexcept override { return nullptr; }

 private:
  std::shared_ptr<Line> line_;
  std::uint64_t ticket_;
};

bool Line::is_open_to(Part part) const {
  // Acquire: whoever finds it empty posts after those who have left, with the release in `leave`.
  if (serving_.load(std::memory_order_acquire) != next_ticket_) return false;
  if (part != Part::bare_note) return true;
  const std::scoped_lock lock{mutex_};
  return failures_.empty();
}

void Line::forgive(std::uint64_t ticket) {
  const std::scoped_lock lock{mutex_};
  const auto found = failures_.find(ticket);
  if (found == failures_.end()) return;
  // A note's error stands for all failures before it.
  for (auto at = found->second.is_of_note ? failures_.begin() : found; at != std::next(found); ++at)
    at->second.forgiven_from = std::min(at->second.forgiven_from, next_ticket_);
}

Error Line::failure_before(std::uint64_t ticket) {
  const std::scoped_lock lock{mutex_};
  std::erase_if(failures_, [&](const auto& each) { return each.second.forgiven_from <= ticket; });
  for (const auto& [earlier, failure] : failures_) {
    if (earlier < ticket && !failure.is_of_note) {
      return {static_cast<Errc>(failure.error.code().value()),
              "the note was not sent, as an earlier operation has failed: " + failure.error.message()};
    }
  }
  return {};
}

Future<void> Line::turn_of(std::uint64_t ticket) {
  const std::scoped_lock lock{mutex_};
  if (serving_ == ticket) return Future<void>{std::in_place};
  return Future<void>{waiting_[ticket] = new Turn{shared_from_this(), ticket}};
}

/// The first to leave resumes the others in a loop, so that a long line needs no deep stack.
void Line::leave(std::uint64_t ticket, Part part, const Error& obstacle) {
  std::unique_lock lock{mutex_};
  if (obstacle && part != Part::other && obstacle.code() != Errc::cancelled) {
    constexpr std::size_t most_failures = 1024;
    failures_[ticket] = {obstacle, part == Part::bare_note};
    if (failures_.size() > most_failures) {
      std::erase_if(failures_, [&](const auto& each) { return each.second.forgiven_from <= serving_; });
      while (failures_.size() > most_failures / 2) failures_.erase(failures_.begin());  // Later ones stand for them.
    }
  }
  if (serving_ != ticket) {
    left_early_.insert(ticket);
    return;
  }
  while (left_early_.erase(++ticket) != 0) continue;
  serving_.store(ticket, std::memory_order_release);
  if (std::exchange(is_resuming_, true)) return;
  while (const auto next = waiting_.extract(serving_)) {
    lock.unlock();
    next.mapped()->succeed();
    lock.lock();
  }
  if (waiting_.empty()) deadlines_.clear();
  is_resuming_ = false;
}

void Line::give_up(std::uint64_t ticket, Errc reason, detail::Clock::time_point when) {
  std::unique_lock lock{mutex_};
  if (!waiting_.contains(ticket) || when == detail::Clock::time_point::max()) return;
  if (when > detail::Clock::now()) {
    const auto deadline = deadlines_.emplace(when, std::pair{ticket, reason});
    if (deadline == deadlines_.begin()) earlier_deadline_.notify_all();
    // Without a thread, the deadline holds from the operation's start.
    has_timekeeper_ = has_timekeeper_ || attempt([&] { std::thread{&Line::keep_time, shared_from_this()}.detach(); });
    return;
  }
  Turn* const turn = waiting_.extract(ticket).mapped();
  lock.unlock();
  turn->fail(
      {reason, std::string{reason == Errc::cancelled ? "the operation was cancelled" : "the operation timed out"} +
                   " behind one that waits for a CUDA stream. It had not started."});
}

void Line::keep_time() {
  constexpr std::chrono::seconds longest_sleep{1};
  std::unique_lock lock{mutex_};
  while (!deadlines_.empty()) {
    const auto [when, whose] = *deadlines_.begin();
    if (const auto now = detail::Clock::now(); when > now) {
      earlier_deadline_.wait_for(lock, std::min(when, now + longest_sleep) - now);
      continue;
    }
    deadlines_.erase(deadlines_.begin());
    lock.unlock();
    give_up(whose.first, whose.second, when);
    lock.lock();
  }
  has_timekeeper_ = false;
}

}  // namespace weft::python

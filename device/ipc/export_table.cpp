// Checking exported ranges, finding the freed ones, and having peers unmap what is released.
#include "device/ipc/export_table.hpp"

#include "device/cuda/pointers.hpp"

namespace weft::detail::cuda {
namespace {

/// A peer unmaps only when its running kernels have ended.
constexpr std::chrono::seconds longest_release{5};

/// Tells a peer that is stopped, and so unmaps nothing, from one that is slow.
class MonitorPulse {
 public:
  explicit MonitorPulse(MonitorPage& page) noexcept : page_(page) {}

  /// Call it again and again.
  bool has_stopped() noexcept {
    const bool is_due = Clock::now() >= due_;
    if (page_.rounds == seen_) {
      page_.wake_monitor();
      return is_due;
    }
    if (is_due) {
      seen_ = page_.rounds;
      due_ = time_after(longest_silence);
    }
    return false;
  }

 private:
  static constexpr std::chrono::milliseconds longest_silence{250};

  MonitorPage& page_;
  std::uint64_t seen_ = page_.rounds;
  Clock::time_point due_ = time_after(longest_silence);
};

struct Registry {
  const pid_t process = ::getpid();
  std::mutex mutex;
  std::vector<std::weak_ptr<ExportTable>> tables;
  std::unordered_map<std::uint64_t, std::size_t> regions;  // By allocation.
};

/// Small allocations share the huge pages in which the driver maps them.
bool may_share_pages(const std::byte* first, std::uint64_t first_size, const GpuAllocation& second) noexcept {
  return address_of(first) < round_up(address_of(second.base) + second.size, huge_page) &&
         address_of(second.base) < round_up(address_of(first) + first_size, huge_page);
}

}  // namespace

std::shared_ptr<ExportTable> ExportTable::make(std::shared_ptr<local::PeerLink> link) {
  auto table = std::make_shared<ExportTable>(std::move(link));
  auto& registry = process_wide<Registry>();
  const std::scoped_lock lock{registry.mutex};
  std::erase_if(registry.tables, [](const auto& other) { return other.expired(); });
  registry.tables.push_back(table);
  return table;
}

void ExportTable::on_registered(std::uint64_t allocation) {
  auto& registry = process_wide<Registry>();
  const std::scoped_lock lock{registry.mutex};
  ++registry.regions[allocation];
}

void ExportTable::on_released(std::uint64_t allocation) noexcept {
  auto& registry = process_wide<Registry>();
  if (registry.process != ::getpid()) return;  // A forked child must leave its parent's connections alone.
  std::vector<std::pair<std::shared_ptr<ExportTable>, std::uint64_t>> requests;
  // Without the memory for this, the sweep still finds the allocation once it has been freed.
  static_cast<void>(attempt([&] {
    const std::scoped_lock lock{registry.mutex};
    const auto count = registry.regions.find(allocation);
    if (count == registry.regions.end() || --count->second != 0) return;
    registry.regions.erase(count);
    for (const auto& known : registry.tables) {
      const std::shared_ptr<ExportTable> table = known.lock();
      if (const auto request = table ? table->begin_release(allocation) : std::nullopt)
        requests.emplace_back(table, *request);
    }
  }));
  const Clock::time_point limit = time_after(longest_release);
  for (const auto& [table, request] : requests) table->end_release(allocation, request, limit);
}

std::optional<std::uint64_t> ExportTable::begin_release(std::uint64_t allocation) {
  const std::scoped_lock lock{mutex_};
  const auto known = exports_.find(allocation);
  if (known == exports_.end()) return std::nullopt;
  // The entry stays meanwhile, for the checks of copies that have just landed.
  return known->second.unmap_request = ask_to_unmap({allocation, false});
}

void ExportTable::end_release(std::uint64_t allocation, std::uint64_t request, Clock::time_point limit) {
  const auto is_done = [&](std::uint64_t number) {
    return MonitorPage::theirs(*link_).unmaps_done[number % MonitorPage::unmap_slots].load() > number;
  };
  std::unique_lock lock{mutex_};
  // A peer that is stopped costs the time once, and not for each region.
  if (overdue_ && is_done(*overdue_)) overdue_.reset();
  MonitorPulse pulse{MonitorPage::theirs(*link_)};
  for (Clock::duration pause = std::chrono::microseconds{20}; !is_done(request) && !overdue_ && !link_->has_ended();
       pause = std::min<Clock::duration>(2 * pause, std::chrono::milliseconds{1})) {
    if (Clock::now() >= limit || pulse.has_stopped()) overdue_ = request;
    lock.unlock();
    std::this_thread::sleep_for(pause);
    lock.lock();
    post_unmap_requests();
  }
  if (const auto known = exports_.find(allocation); known != exports_.end() && known->second.unmap_request == request)
    exports_.erase(known);
}

bool ExportTable::add(const GpuAllocation& allocation) {
  Export made{.base = allocation.base, .pieces = {}, .unmap_request = {}};
  if (allocation.first_buffer == allocation.last_buffer)
    made.pieces.push_back({allocation.size, allocation.first_buffer});
  while (made.pieces.empty() || made.size() < allocation.size) {
    const std::uint64_t offset = made.pieces.empty() ? 0 : made.size();
    const PointerFacts facts = PointerFacts::of(allocation.base + offset);
    if (facts.mapping_size == 0) return false;
    made.pieces.push_back({offset + facts.mapping_size, facts.buffer});
  }
  if (!is_whole(allocation)) return false;

  const std::scoped_lock lock{mutex_};
  // The peer has to let go of what lay at this address before.
  std::erase_if(exports_, [&](const auto& other) {
    return may_share_pages(other.second.base, other.second.size(), allocation) &&
           forget_if_freed(other.first, other.second);
  });
  exports_[allocation.id] = std::move(made);
  return true;
}

bool ExportTable::Export::is_intact(std::uint64_t offset, std::uint64_t length) const noexcept {
  if (!fits(offset, length, size())) return false;
  for (auto piece = std::ranges::upper_bound(pieces, offset, {}, &Piece::end); piece != pieces.end(); ++piece) {
    if (buffer_at(base + piece->end - 1) != piece->buffer) return false;
    if (piece->end >= offset + length) break;
  }
  return true;
}

bool ExportTable::answer_checks() {
  const MonitorPage& theirs = MonitorPage::theirs(*link_);
  MonitorPage& mine = MonitorPage::mine(*link_);
  const std::uint64_t count = std::min(theirs.checks_asked.load() - checks_answered_, MonitorPage::check_slots);
  if (count == 0) return false;
  const std::scoped_lock lock{mutex_};
  // Relaxed, for the slots: the two counters order them.
  constexpr auto relaxed = std::memory_order_relaxed;
  for (const std::uint64_t end = checks_answered_ + count; checks_answered_ != end; ++checks_answered_) {
    const std::uint64_t slot = checks_answered_ % MonitorPage::check_slots;
    const MonitorPage::Check& check = theirs.checks[slot];
    const auto known = exports_.find(check.allocation.load(relaxed));
    RangeState state = RangeState::not_exported;
    if (known != exports_.end()) {
      const bool is_intact = known->second.is_intact(check.offset.load(relaxed), check.size.load(relaxed));
      state = is_intact ? RangeState::intact : RangeState::freed;
    }
    mine.answers[slot].store(state, relaxed);
  }
  mine.checks_answered = checks_answered_;
  return true;
}

void ExportTable::sweep() {
  std::vector<std::uint64_t> allocations;
  {
    const std::scoped_lock lock{mutex_};
    post_unmap_requests();
    for (const auto& [allocation, known] : exports_) allocations.push_back(allocation);
  }
  for (const std::uint64_t allocation : allocations) {
    answer_checks();
    const std::scoped_lock lock{mutex_};
    const auto known = exports_.find(allocation);
    if (known != exports_.end() && forget_if_freed(allocation, known->second)) exports_.erase(known);
  }
}

bool ExportTable::forget_if_freed(std::uint64_t allocation, const Export& known) {
  if (known.is_intact(0, known.size())) return false;
  ask_to_unmap({allocation, true});
  return true;
}

std::uint64_t ExportTable::ask_to_unmap(const UnmapRequest& request) {
  const std::uint64_t number = unmaps_posted_ + unposted_.size();
  unposted_.push_back(request);
  post_unmap_requests();
  return number;
}

void ExportTable::post_unmap_requests() noexcept {
  if (unposted_.empty()) return;
  MonitorPage& theirs = MonitorPage::theirs(*link_);
  MonitorPage& mine = MonitorPage::mine(*link_);
  for (; !unposted_.empty() && unmaps_posted_ - theirs.unmaps_taken < MonitorPage::unmap_slots; unposted_.pop_front()) {
    MonitorPage::Unmap& slot = mine.unmaps[unmaps_posted_++ % MonitorPage::unmap_slots];
    slot.allocation = unposted_.front().allocation;
    slot.is_freed = unposted_.front().is_freed ? 1 : 0;
  }
  mine.unmaps_asked = unmaps_posted_;
  theirs.wake_monitor();
}

}  // namespace weft::detail::cuda

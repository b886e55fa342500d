// Registrations of regions and of GPU allocations.
#include "transports/verbs/registrar.hpp"

namespace weft::detail::verbs {
namespace {

/// A registration keeps GPU memory that has been freed from being used again, and CUDA tells nobody of a free.
constexpr std::chrono::milliseconds allocation_check_period{100};
constexpr std::size_t most_allocations = 1024;

}  // namespace

GpuFlush& Registrar::gpu_flush(Card& card, const PathRecord& path, std::uint8_t device) {
  for (const Ref<GpuFlush>& flush : gpu_flushes_) {
    if (&flush->card() == &card && flush->device() == device) return *flush;
  }
  Ref<GpuFlush> made{new GpuFlush{card, path, device}};
  GpuFlush& flush = *gpu_flushes_.emplace_back(std::move(made));
  threads_.add(Ref<SlowTask>{&flush});
  return flush;
}

GpuFlush* Registrar::find_gpu_flush(const Card* card, unsigned device) const noexcept {
  for (const Ref<GpuFlush>& flush : gpu_flushes_) {
    const bool is_meant = (card == nullptr || &flush->card() == card) && flush->device() == device;
    if (is_meant && flush->is_done() && !flush->failure()) return flush.get();
  }
  return nullptr;
}

/// The kernel pins pages for writing where windows may be bound.
bool Registrar::takes_windows(const RegionState& region, Card& card) const noexcept {
  if (!card.windows().has_windows() || !region.is_writable()) return false;
  if (region.gpu() == nullptr) return true;
  const GpuFlush* flush = find_gpu_flush(&card, region.gpu()->device);
  return flush != nullptr && flush->binds_windows();
}

unsigned Registrar::access_to(const RegionState& region, Card& card) const noexcept {
  return (region.is_writable() ? IBV_ACCESS_LOCAL_WRITE : 0) | (takes_windows(region, card) ? IBV_ACCESS_MW_BIND : 0);
}

Ref<RegisteredRange> Registrar::make(Card& card, std::span<std::byte> memory, unsigned access,
                                     const GpuAllocation* gpu) {
  return Ref{new RegisteredRange{card, memory, access, gpu, [this] { return forget_allocations(); }}};
}

void Registrar::start(RegisteredRange& range, RdmaMetrics& metrics) {
  metrics.registrations += range.part_count();
  range.is_slow() ? threads_.add(Ref<SlowTask>{&range}) : range.finish();
}

Ref<RegisteredRange> Registrar::start(Card& card, std::span<std::byte> memory, unsigned access,
                                      const GpuAllocation* gpu, RdmaMetrics& metrics) {
  Ref<RegisteredRange> range = make(card, memory, access, gpu);
  start(*range, metrics);
  return range;
}

/// Undoing a registration takes about as long as making it.
void Registrar::let_go(Ref<RegisteredRange> range) noexcept {
  if (!range->is_slow() || !range->is_done()) return;
  Ref<SlowTask> task{range.get()};
  range = {};
  threads_.add(std::move(task));
}

Ref<RegisteredRange> Registrar::of(const RegionState& region, Card& card, RdmaMetrics& metrics) {
  Attachments& attachments = region.attachments();
  if (MemoryAttachment* known = attachments.find(&card)) return Ref{static_cast<RegisteredRange*>(known)};
  // Such a region stands for a bare buffer. That may still fit into the GPU's BAR1 if its allocation does not.
  if (region.gpu() != nullptr && region.access() == Access::none && region.is_writable()) {
    Ref<RegisteredRange> whole = of_allocation(region, card, metrics);
    if (!whole->is_done() || !whole->failure()) return whole;
  }
  std::unique_lock lock{card.registering};
  if (MemoryAttachment* known = attachments.find(&card)) return Ref{static_cast<RegisteredRange*>(known)};
  Ref<RegisteredRange> range = make(card, {region.data(), region.size()}, access_to(region, card), region.gpu());
  range->add_ref();
  attachments.add(*range);
  lock.unlock();
  start(*range, metrics);
  return range;
}

// GPU allocations.

Ref<RegisteredRange> Registrar::of_allocation(const RegionState& region, Card& card, RdmaMetrics& metrics) {
  const GpuAllocation& allocation = *region.gpu();
  const AllocationName name{allocation.id, allocation.base, &card};
  std::unique_lock lock{mutex_};
  if (const auto known = allocations_.find(name); known != allocations_.end()) return known->second;
  Ref<RegisteredRange> range = make(card, {allocation.base, allocation.size}, access_to(region, card), &allocation);
  // A chunk that waits for one asks for it again, so only those that are done may go.
  const auto oldest = std::ranges::find_if(allocations_, [](const auto& entry) { return entry.second->is_done(); });
  Ref<RegisteredRange> evicted;
  if (allocations_.size() >= most_allocations && oldest != allocations_.end())
    evicted = std::move(allocations_.extract(oldest).mapped());
  allocations_.emplace(name, range);
  lock.unlock();
  if (evicted) let_go(std::move(evicted));
  if (!sweep_.is_set()) loop_.set(sweep_, allocation_check_period);
  start(*range, metrics);
  return range;
}

bool Registrar::forget_allocations() {
  std::vector<Ref<RegisteredRange>> forgotten;  // They end outside the lock.
  const std::scoped_lock lock{mutex_};
  forgotten.reserve(allocations_.size());
  std::erase_if(allocations_, [&](const auto& entry) {
    const bool takes_room = entry.second->is_done() && !entry.second->failure();
    if (takes_room) forgotten.push_back(entry.second);
    return takes_room;
  });
  return !forgotten.empty();
}

void Registrar::sweep() {
  std::vector<Ref<RegisteredRange>> freed;
  std::unique_lock lock{mutex_};
  std::erase_if(allocations_, [&](const auto& entry) {
    if (Gpus::get()->is_intact(*entry.second->gpu())) return false;
    freed.push_back(entry.second);
    return true;
  });
  if (!allocations_.empty()) loop_.set(sweep_, allocation_check_period);
  lock.unlock();
  for (Ref<RegisteredRange>& range : freed) let_go(std::move(range));
}

}  // namespace weft::detail::verbs

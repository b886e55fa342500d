// Finds or starts the registrations that one worker needs. Those that are slow run on other threads.
//
// How long one lasts depends on what is known of its memory. A region's ends with the region. A GPU allocation has an
// id that is never used again, so that of a bare buffer in it lasts until the allocation is freed. Nothing tells when
// host memory is unmapped, so a bare buffer there is not registered at all.
#pragma once

#include <weft/metrics.hpp>

#include "engine/runtime/event_loop.hpp"
#include "transports/verbs/gpu_flush.hpp"
#include "transports/verbs/memory.hpp"

namespace weft::detail::verbs {

class Registrar : Immovable {
 public:
  /// `wakeup` is the worker's eventfd.
  Registrar(EventLoop& loop, const std::shared_ptr<Fd>& wakeup) noexcept : loop_(loop), wakeup_(wakeup) {}

  /// After false, the worker's listeners are woken when it is.
  bool is_done(SlowTask& task) { return task.is_done_or_rings(wakeup_); }

  /// It lasts as long as the worker. No memory of that GPU is registered until it has succeeded.
  GpuFlush& gpu_flush(Card& card, const PathRecord& path, std::uint8_t device);
  /// Null unless one has been set up, on that card or with null on any. The device may be a peer's word.
  [[nodiscard]] GpuFlush* find_gpu_flush(const Card* card, unsigned device) const noexcept;

  [[nodiscard]] bool takes_windows(const RegionState& region, Card& card) const noexcept;
  /// The registration that holds all of a region, and gives peers no rights.
  Ref<RegisteredRange> of(const RegionState& region, Card& card, RdmaMetrics& metrics);
  /// One that is the caller's alone.
  Ref<RegisteredRange> start(Card& card, std::span<std::byte> memory, unsigned access, const GpuAllocation* gpu,
                             RdmaMetrics& metrics);

 private:
  using AllocationName = std::tuple<std::uint64_t, const std::byte*, const Card*>;

  Ref<RegisteredRange> make(Card& card, std::span<std::byte> memory, unsigned access, const GpuAllocation* gpu);
  void start(RegisteredRange& range, RdmaMetrics& metrics);
  void let_go(Ref<RegisteredRange> range) noexcept;
  [[nodiscard]] unsigned access_to(const RegionState& region, Card& card) const noexcept;
  Ref<RegisteredRange> of_allocation(const RegionState& region, Card& card, RdmaMetrics& metrics);
  bool forget_allocations();
  void sweep();

  EventLoop& loop_;
  const std::shared_ptr<Fd>& wakeup_;
  std::vector<Ref<GpuFlush>> gpu_flushes_;
  std::mutex mutex_;  // A task that finds no room on a GPU empties the map below.
  std::map<AllocationName, Ref<RegisteredRange>> allocations_;
  Timer sweep_{Callback::to<&Registrar::sweep>(this), Timer::Kind::quiet};
  TaskThreads threads_;
};

}  // namespace weft::detail::verbs

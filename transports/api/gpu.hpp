// What the device layer gives to workers: a queue for work on GPUs.
#pragma once

#include <bit>
#include <memory>

#include "engine/gpu/gpus.hpp"
#include "engine/gpu/uses.hpp"
#include "engine/runtime/event_loop.hpp"
#include "engine/settings/config.hpp"
#include "transports/api/lane.hpp"

namespace weft::detail {

/// For a copy through a peer's keys, which the peer may take back at any time.
class GpuPermit {
 public:
  /// Called just before each launch, with a ticket as for `Uses::announce`. If it says no, nothing is copied.
  virtual bool allows(Ticket ticket) noexcept = 0;

 protected:
  ~GpuPermit() = default;
};

/// One copy or atomic on a GPU. Its owner lends it to a queue until `on_done`, which is called once, from the loop.
class GpuJob : public Link<GpuJob> {
 public:
  explicit GpuJob(Callback callback) noexcept : on_done(callback) {}
  [[nodiscard]] bool is_running() const noexcept { return is_linked(); }

  Callback on_done;
  /// Whether it touches memory of another GPU that only the primary context has been given access to.
  bool needs_primary_context = false;
  GpuPermit* permit = nullptr;            ///< With one, its kernels heed vetoes.
  Ticket ticket = CompletionBoard::done;  ///< Set when it is started.
  Error failure;
  std::uint64_t result = 0;  ///< Of an atomic.
  PinnedBlock scratch;       ///< For the queue's own use.
};

/// The host's side of a copy is pinned memory.
struct GpuCopy {
  std::byte* to;
  const std::byte* from;
  std::uint64_t size;
};

/// Joins copies that follow each other on both sides.
class CopyList {
 public:
  void reserve_more(std::size_t count) { copies_.reserve(std::bit_ceil(copies_.size() + count)); }
  void add(std::byte* to, const std::byte* from, std::uint64_t size) {
    if (GpuCopy* last = copies_.empty() ? nullptr : &copies_.back();
        last != nullptr && last->to + last->size == to && last->from + last->size == from) {
      last->size += size;
    } else {
      copies_.push_back({to, from, size});
    }
  }
  [[nodiscard]] std::span<const GpuCopy> all() const noexcept { return copies_; }

 private:
  PoolVector<GpuCopy> copies_;
};

enum class GpuMove : std::uint8_t { to_host, to_gpu, between_gpus };
constexpr bool is_over_pcie(GpuMove move) noexcept { return move != GpuMove::between_gpus; }

enum class CopyWay : std::uint8_t {
  cheapest,
  sparing_kernels,  ///< To or from the host, in a way that a kernel which waits for Weft cannot hold up.
  by_kernel,        ///< The driver's own copies heed no veto, and cannot run from one allocation into the next.
};

/// Runs a worker's jobs on GPUs.
class GpuQueue : Immovable {
 public:
  virtual ~GpuQueue() = default;

  virtual void copy(GpuJob& job, std::uint8_t device, GpuMove move, std::span<const GpuCopy> copies,
                    CopyWay way = CopyWay::cheapest) = 0;
  /// `mapped` says where the remote regions of the plan's pairs are mapped, one pair after the other.
  virtual void copy(GpuJob& job, std::uint8_t device, GpuMove move, Direction direction, const PagePlan& plan,
                    std::span<std::byte* const> mapped) = 0;
  /// Atomics on one GPU are applied in their order.
  virtual void apply(GpuJob& job, std::uint8_t device, std::byte* word, const AtomicRequest& request) = 0;
  [[nodiscard]] virtual bool is_idle() const noexcept = 0;

 protected:
  GpuQueue() = default;
};

/// The device layer's entry point. A process that has a driver has one, which is never destroyed.
class GpuSupport {
 public:
  [[nodiscard]] virtual std::unique_ptr<GpuQueue> open_queue(EventLoop& loop, const Config& config,
                                                             Callback on_idle) const = 0;
  /// Where GPUs mark their finished work. Call it only after `Gpus::prepare`.
  [[nodiscard]] virtual const CompletionBoard& board() const noexcept = 0;

 protected:
  ~GpuSupport() = default;
};

}  // namespace weft::detail

// Reading a key table, and letting one GPU of this process reach another's memory.
#include "device/ipc/gpu_access.hpp"

#include <map>

#include "device/cuda/driver_thread.hpp"
#include "device/cuda/pointers.hpp"
#include "device/ipc/shared_handles.hpp"

namespace weft::detail::cuda {
namespace {

/// Which allocations each GPU has been given access to. That lasts until they are freed.
class PeerAccess {
 public:
  GpuAccess reach(const KeyView& view, const GpuAllocation& start, std::uint8_t device) {
    // Access goes by physical allocation, so where there are several it depends on what the key covers.
    const bool is_in_pieces = view.allocation != view.first_buffer;
    const Name name{view.allocation, is_in_pieces ? view.offset : 0, is_in_pieces ? view.size : 0, device};
    std::unique_lock lock{mutex_};
    if (const auto known = known_.find(name); known != known_.end()) {
      const auto& outcome = known->second.outcome;
      if (!outcome) return GpuAccess::asked_for();
      return *outcome ? GpuAccess::mapped(view, **outcome) : GpuAccess::unmappable(outcome->message());
    }
    if (known_.size() >= prune_at_) {
      std::erase_if(known_, [](const auto& entry) { return entry.second.outcome && !is_intact(entry.second.start); });
      prune_at_ = 2 * known_.size() + 64;
    }
    known_.emplace(name, Known{start, {}});
    lock.unlock();
    DriverThread::mapping().add([=, this] {
      Result<Reachability> outcome = attempt([&] { return enable(view, Device::get(device)); });
      const std::scoped_lock later{mutex_};
      known_.at(name).outcome.emplace(std::move(outcome));
    });
    return GpuAccess::asked_for();
  }

 private:
  using Name = std::tuple<std::uint64_t, std::uint64_t, std::uint64_t, std::uint8_t>;
  struct Known {
    GpuAllocation start;
    std::optional<Result<Reachability>> outcome;
  };

  static Reachability enable(const KeyView& view, Device& device) {
    constexpr const char* what = "reach one GPU from the other";
    const Device& owner = Device::get(view.device);
    const InContext in{device.context()};
    const CUmemAccessDesc rights = device.access();
    if (view.sharing == Sharing::pool || view.sharing == Sharing::private_pool) {
      process_wide<SharedPools>().allow(PointerFacts::of(pointer_to(view.address - view.offset)).pool, rights);
    } else if (view.sharing == Sharing::ipc || view.sharing == Sharing::other) {
      const CUresult result = driver().cuCtxEnablePeerAccess(owner.context(), 0);
      if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result, what);
    } else {
      for (CUdeviceptr at = view.address; at < view.address + view.size;) {
        const PointerFacts piece = PointerFacts::of(pointer_to(at));
        if (piece.mapping_size == 0) check(CUDA_ERROR_INVALID_VALUE, what);
        check(driver().cuMemSetAccess(piece.mapping_base, piece.mapping_size, &rights, 1), what);
        at = piece.mapping_base + piece.mapping_size;
      }
    }
    return Reachability::of(device, owner.uuid(), view.address);
  }

  std::mutex mutex_;
  std::map<Name, Known> known_;
  std::size_t prune_at_ = 64;
};

}  // namespace

GpuAccess reach_in_process(KeyView view, std::uint8_t device) {
  if (view.first_buffer == 0) return GpuAccess::refused(Refusal::denied);
  const GpuAllocation start{.base = pointer_to(view.address - view.offset),
                            .size = 1,
                            .first_buffer = view.first_buffer,
                            .last_buffer = view.first_buffer};
  if (!is_intact(start)) return GpuAccess::refused(Refusal::freed);
  if (view.allocation != view.first_buffer && view.size != 0) {  // It is a range of several physical allocations.
    const std::uint64_t checked = view.size <= most_walked ? view.size : 1;
    if (!identify(pointer_to(view.address + view.size - checked), checked) ||
        buffer_at(pointer_to(view.address + view.size / 2)) == 0) {
      return GpuAccess::refused(Refusal::freed);
    }
  }
  view.mapped = pointer_to(view.address);
  GpuAccess reach =
      view.device == device ? GpuAccess::mapped(view, {}) : process_wide<PeerAccess>().reach(view, start, device);
  reach.in_process = start;
  return reach;
}

}  // namespace weft::detail::cuda

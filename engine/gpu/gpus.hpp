// What the library knows of GPU memory without knowing CUDA. The device layer stands behind it.
#pragma once

#include <weft/result.hpp>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

/// How another process can map an allocation, or why it cannot. The values are seen by peers.
enum class Sharing : std::uint8_t {
  ipc,
  virtual_memory,
  fabric,  ///< Virtual memory that has a fabric handle and no descriptor.
  pool,
  private_virtual_memory,
  private_pool,
  other,
  memory_file,  ///< Host memory that Weft has allocated.
  pinned_host,  ///< Host memory that only the GPUs of its own process reach.
};

/// Whether it is GPU memory that another process can map.
constexpr bool is_mappable(Sharing sharing) noexcept { return sharing <= Sharing::pool; }

/// The allocation that holds some bytes, or for virtual memory, the run of physical ones.
struct GpuAllocation {
  std::byte* base = nullptr;
  std::uint64_t size = 0;
  std::uint64_t id = 0;  ///< Never given out again, unlike the address.
  /// The driver's ids for the first and the last byte.
  std::uint64_t first_buffer = 0;
  std::uint64_t last_buffer = 0;
  std::uint8_t device = 0;
  Sharing sharing = Sharing::other;
};

/// Host memory that the program has pinned, and that `device` reaches at the same address.
struct PinnedRange {
  const std::byte* base = nullptr;
  std::uint64_t size = 0;
  std::uint8_t device = 0;

  [[nodiscard]] bool holds(const std::byte* data, std::uint64_t length) const noexcept {
    return fits(reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(base), length, size);
  }
};

/// How long an owner waits for a peer's GPU copy through a key that it has withdrawn. A copy takes milliseconds, unless
/// it heeds no veto, and its process is stopped between checking the key and the launch.
inline constexpr std::chrono::seconds longest_gpu_copy{5};

/// GPU memory in the form that an RDMA card's driver takes.
struct DmaBuf {
  /// Where a processor is joined to its GPU by NVLink, the usual way from a card leads through that processor.
  enum class Way : std::uint8_t { usual, pcie };

  Fd file;
  std::uint64_t offset = 0;  ///< Of the first byte that was asked for.
};

class PinnedBlock;

/// Any thread may call.
class Gpus {
 public:
  /// Null in a process without a driver, and until its first context is made.
  // Acquire: pairs with `install`.
  static Gpus* get() noexcept { return installed.load(std::memory_order_acquire); }
  static void install(Gpus& gpus) noexcept { installed.store(&gpus, std::memory_order_release); }

  /// False for GPU memory, and for an address that may have been some and is none now.
  [[nodiscard]] virtual bool is_host(const void* pointer) noexcept = 0;
  /// For what is not host memory. An error's message goes on from a subject: "... has been freed".
  [[nodiscard]] virtual Result<GpuAllocation> identify(const std::byte* data, std::size_t size) = 0;
  /// False once it has been freed, even if its address is in use again.
  [[nodiscard]] virtual bool is_intact(const GpuAllocation& allocation) noexcept = 0;
  [[nodiscard]] virtual std::optional<PinnedRange> find_pinned(const void* pointer) noexcept = 0;
  /// Loads Weft's kernels, which waits for those that are running. Throws.
  virtual void prepare(std::uint8_t device) = 0;
  /// These two count the regions of an allocation. The last release has the peers unmap it, and waits for that.
  virtual void on_registered(const GpuAllocation& allocation) = 0;
  virtual void on_released(const GpuAllocation& allocation) noexcept = 0;
  /// GPU memory that a peer can map. Neither making nor dropping it waits for a kernel. Throws.
  [[nodiscard]] virtual std::shared_ptr<const GpuAllocation> allocate_shareable(std::uint8_t device,
                                                                                std::size_t size) = 0;
  /// Throws.
  [[nodiscard]] virtual PinnedBlock pin(std::uint8_t device, std::size_t size) = 0;
  virtual void unpin(std::byte* data, std::size_t size) noexcept = 0;

  // For RDMA cards.
  /// Such as "0000:3b:00.0", or empty.
  [[nodiscard]] virtual std::string pci_address(std::uint8_t device) = 0;
  [[nodiscard]] virtual bool allows_rdma(std::uint8_t device) = 0;
  /// Before a card is given the allocation. From then on, a `cudaMemcpy` or `cudaMemset` that has returned is done with
  /// it. It may wait for those that are not.
  virtual void prepare_for_rdma(const GpuAllocation& /*allocation*/) {}
  [[nodiscard]] virtual Result<DmaBuf> export_dma_buf(const GpuAllocation& allocation, std::byte* data,
                                                      std::size_t size, DmaBuf::Way way) = 0;
  /// Whether a running kernel may miss what a card has written, until `flush_rdma_writes`.
  [[nodiscard]] virtual bool needs_rdma_flush(std::uint8_t device) = 0;
  virtual Error flush_rdma_writes(std::uint8_t device) = 0;

 protected:
  ~Gpus() = default;

 private:
  static inline constinit std::atomic<Gpus*> installed{nullptr};
};

inline bool is_host_pointer(const void* pointer) noexcept {
  Gpus* gpus = Gpus::get();
  if (gpus == nullptr) [[likely]]
    return true;
  return gpus->is_host(pointer);
}

/// Uninitialised host memory that every GPU can reach at the same address. It comes from a pool.
class PinnedBlock {
 public:
  PinnedBlock() = default;
  PinnedBlock(std::byte* data, std::size_t size) noexcept : data_(data), size_(size) {}
  PinnedBlock(PinnedBlock&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  PinnedBlock& operator=(PinnedBlock other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~PinnedBlock() {
    if (data_ != nullptr) Gpus::get()->unpin(data_, size_);
  }

  [[nodiscard]] std::byte* data() const noexcept { return data_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Only in a process that has a driver.
inline Result<PinnedBlock> try_pin(std::uint8_t device, std::size_t size) {
  return attempt([&] { return Gpus::get()->pin(device, size); });
}

}  // namespace weft::detail

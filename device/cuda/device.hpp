// What Weft keeps for each GPU, for the life of the process: its contexts, kernels, streams and memory.
// Any thread may call, and all that can fail throws.
#pragma once

#include <memory>
#include <mutex>

#include "device/cuda/driver.hpp"
#include "device/cuda/retained_pool.hpp"
#include "device/kernels/page_loops.hpp"
#include "transports/api/gpu.hpp"
#include "transports/api/transport.hpp"

namespace weft::detail::cuda {

/// This process's board and vetoes, which need no CUDA until a GPU is to use them.
struct SharedBoard {
  CompletionBoard* board;
  int file;
  Vetoes* vetoes;
  int vetoes_file;
};
SharedBoard shared_board();

inline RetainedPool& pinned_pool() { return process_wide<RetainedPool>(); }

/// Finds the GPUs, and whether Weft's kernels load on them. It starts CUDA, and may wait for running kernels.
TransportSurvey survey_gpus();

/// Weft's kernels in one context.
struct KernelSet {
  /// Into the current context, which waits for the kernels that run there and holds its launches up meanwhile.
  static KernelSet load(CUdevice device);

  CUmodule module = nullptr;
  std::array<CUfunction, 4> functions{};
  kernels::BlockCounts* block_counts = nullptr;  ///< One for each line of the board.
};

/// A stream, with its line on the board. All have the default priority.
struct Stream {
  /// Which context it belongs to.
  enum class Kind : std::uint8_t { primary, auxiliary };

  Kind kind = Kind::primary;
  CUcontext context = nullptr;
  std::uint64_t most_blocks = 1;  ///< Of a copy kernel. Its user sets this from `Device::most_blocks`.
  CUstream handle = nullptr;
  std::uint32_t line = 0;
  std::uint64_t count = 0;      ///< What the line reaches when all is done.
  std::byte* starts = nullptr;  ///< GPU memory for the tensors' addresses, once a page kernel has had too many.
};

class Device : Immovable {
 public:
  static Device& get(std::uint8_t ordinal);

  [[nodiscard]] std::uint8_t ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] CUcontext context() const noexcept { return context_; }
  [[nodiscard]] const CUuuid& uuid() const noexcept { return uuid_; }
  [[nodiscard]] const CompletionBoard& board() const noexcept { return *board_; }
  /// Lets this GPU read and write virtual or pool memory.
  [[nodiscard]] CUmemAccessDesc access() const noexcept;
  /// Whether its atomics reach the memory of the GPU with that identity. For one that CUDA_VISIBLE_DEVICES hides from
  /// this process, the first call starts NVML, which is slow.
  [[nodiscard]] bool has_atomics_to(const CUuuid& gpu) const;

  /// A context of Weft's own, or null if the driver gives none. The driver locks the current context while a call waits
  /// for kernels, so with this one current such a call holds up no launch of the program's. The first call makes it,
  /// which takes 0.2 s and 260 MiB on an H100.
  CUcontext auxiliary_context() noexcept;
  /// The context for those calls.
  CUcontext context_for_waiting() noexcept { return auxiliary_context() != nullptr ? auxiliary_ : context_; }
  /// Whether CUDA_DEVICE_MAX_CONNECTIONS makes the streams of a context share a work queue, in which a kernel of Weft's
  /// would wait behind the program's. Weft's then run in the auxiliary context.
  static bool is_short_of_work_queues() noexcept;

  /// Loading waits for running kernels and holds up all launches, so only a registration does it.
  void load_kernels();
  /// Loads them into the auxiliary context, if there is one. That waits for no kernel.
  void load_auxiliary_kernels();
  /// The kind of stream for a kernel, or nothing while none is loaded. `is_detour` is for one without a `PrimaryTurn`.
  [[nodiscard]] std::optional<Stream::Kind> kind_for_kernels(bool needs_primary, bool is_detour) noexcept;
  /// The bound on the grid of a copy kernel for such a move.
  [[nodiscard]] std::uint64_t most_blocks(GpuMove move, const Config& config) const noexcept;

  /// In the stream's context.
  template <class Arguments>
  void launch(const Stream& stream, std::uint64_t blocks, std::uint32_t threads, Arguments arguments) {
    launch(kernels_for(stream.kind), Arguments::name, stream.handle, blocks, threads, &arguments);
  }
  /// In the stream's context: a copy kernel, which marks its own end. `permit` may be null.
  template <class Arguments>
  Ticket launch_copy(Stream& stream, std::uint64_t blocks, Arguments arguments, GpuPermit* permit) {
    const KernelSet& set = kernels_for(stream.kind);
    arguments.mark = {set.block_counts + stream.line, count_of(stream), stream.count + 1, nullptr, nullptr};
    if (permit != nullptr) {
      arguments.mark.begun = &board_on_gpu_->lines[stream.line].begun;
      arguments.mark.veto = &vetoes_on_gpu_->counts[stream.line];
      if (!permit->allows(CompletionBoard::ticket(stream.line, stream.count + 1))) return mark(stream);
    }
    launch(set, Arguments::name, stream.handle, blocks, Arguments::threads, &arguments);
    return CompletionBoard::ticket(stream.line, ++stream.count);
  }

  Stream take_stream(Stream::Kind kind = Stream::Kind::primary);
  /// With nothing left in it.
  void give(const Stream& stream);
  /// In the stream's context. The ticket is for all that the stream holds so far.
  Ticket mark(Stream& stream);
  /// For a stream that has failed, and so will mark nothing more.
  void write_off(const Stream& stream) noexcept;
  /// The line's count, at the address that the GPU uses.
  [[nodiscard]] std::uint64_t* count_of(const Stream& stream) const noexcept;

  std::byte* take_pinned(std::size_t size);
  std::byte* take_memory(std::size_t size);
  /// Waits until it is zeroed, and is never given back.
  std::byte* take_zeroed_memory(std::size_t size);
  /// As in `Gpus`.
  std::shared_ptr<const GpuAllocation> allocate_shareable(std::size_t size);
  RetainedPool& memory_pool() noexcept { return memory_; }

  explicit Device(std::uint8_t ordinal);

 private:
  struct Loaded : KernelSet {
    std::mutex loading;
    std::atomic<bool> is_loaded{false};  // Publishes the kernels.
  };

  const KernelSet& kernels_for(Stream::Kind kind);
  static void launch(const KernelSet& set, std::string_view name, CUstream stream, std::uint64_t blocks,
                     std::uint32_t threads, void* arguments);
  void load(Loaded& set, CUcontext context, Stream::Kind kind);
  void clear(CUdeviceptr address, std::size_t size, Stream::Kind kind);

  std::uint8_t ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUuuid uuid_{};
  std::uint64_t sm_count_ = 0;
  CompletionBoard* board_;
  CompletionBoard* board_on_gpu_ = nullptr;
  const Vetoes* vetoes_on_gpu_ = nullptr;
  RetainedPool memory_;

  std::mutex mutex_;
  std::vector<Stream> spare_streams_;
  Loaded primary_kernels_;
  std::once_flag making_auxiliary_;
  CUcontext auxiliary_ = nullptr;
  Loaded auxiliary_kernels_;
};

/// Memory that kernels reach through a handle: pinned, or on a GPU.
class KernelMemory : Immovable {
 public:
  enum class Place : std::uint8_t { host, gpu };

  /// Host memory is zeroed.
  KernelMemory(Device& device, Place place, std::size_t size);
  ~KernelMemory() { pool_.give_after_quarantine(data_, size_); }

  template <class T = std::byte>
  [[nodiscard]] T* at(std::size_t offset = 0) const noexcept {
    return reinterpret_cast<T*>(data_ + offset);
  }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  RetainedPool& pool_;
  std::byte* data_;
  std::size_t size_;
};

/// One `T` for each GPU, made from its ordinal at first use and never destroyed: workers may outlive `main`.
template <class T>
T& for_device(std::uint8_t ordinal) {
  static constinit std::array<std::atomic<T*>, 256> all{};
  static constinit std::mutex mutex;
  // Acquire and release: publishes the object.
  if (T* known = all[ordinal].load(std::memory_order_acquire)) return *known;
  const std::scoped_lock lock{mutex};
  if (all[ordinal] == nullptr) all[ordinal].store(new T{ordinal}, std::memory_order_release);
  return *all[ordinal];
}

}  // namespace weft::detail::cuda

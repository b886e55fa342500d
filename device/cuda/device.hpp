// What Weft keeps for each GPU, for the life of the process: its kernels, streams and memory, in the primary context.
// Any thread may call, and all that can fail throws.
#pragma once

#include <memory>
#include <mutex>

#include "device/cuda/driver.hpp"
#include "device/cuda/pool.hpp"
#include "device/kernels/page_loops.hpp"
#include "engine/gpu/uses.hpp"

namespace weft::detail::cuda {

/// This process's board, which needs no CUDA until a GPU is to write to it.
struct SharedBoard {
  Board* board;
  int file;
};
SharedBoard shared_board();

Pool& pinned_pool();

/// A stream, with its line on the board.
struct Stream {
  CUstream handle = nullptr;
  std::uint32_t line = 0;
  std::uint64_t count = 0;     ///< What the line reaches when all is done.
  std::byte* lists = nullptr;  ///< GPU memory for the lists of its page kernels, once one has needed it.
};

class Device : Immovable {
 public:
  static Device& get(std::uint8_t ordinal);

  [[nodiscard]] std::uint8_t ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] CUdevice handle() const noexcept { return device_; }
  [[nodiscard]] CUcontext context() const noexcept { return context_; }
  [[nodiscard]] const CUuuid& uuid() const noexcept { return uuid_; }
  [[nodiscard]] const Board& board() const noexcept { return *board_; }

  /// Loading waits for running kernels, so it is best done before there can be one that waits for Weft.
  void load_kernels();
  /// In this context.
  template <class Arguments>
  void launch(CUstream stream, std::uint64_t blocks, std::uint32_t threads, Arguments arguments) {
    void* parameter = &arguments;
    check(driver().cuLaunchKernel(function(Arguments::name), static_cast<unsigned>(blocks), 1, 1, threads, 1, 1, 0,
                                  stream, &parameter, nullptr),
          "launch a kernel");
  }

  /// In this context: a copy kernel, which marks its own end.
  template <class Arguments>
  Ticket launch_copy(Stream& stream, std::uint64_t blocks, Arguments arguments) {
    load_kernels();
    arguments.mark = {finished_blocks_ + stream.line, count_of(stream), stream.count + 1};
    launch(stream.handle, blocks, kernels::copy_threads, arguments);
    return Board::ticket(stream.line, ++stream.count);
  }

  Stream take_stream();
  /// With nothing left in it.
  void give(const Stream& stream);
  /// In this context. The ticket is for all that the stream holds so far.
  Ticket mark(Stream& stream);
  /// For a stream that has failed, and so will mark nothing more.
  void write_off(const Stream& stream) noexcept;
  /// The line's count, at the address that the GPU uses.
  [[nodiscard]] std::uint64_t* count_of(const Stream& stream) const noexcept;

  std::byte* take_pinned(std::size_t size);
  std::byte* take_memory(std::size_t size);
  /// Waits until it is zeroed, and is never given back.
  std::byte* take_zeroed_memory(std::size_t size);
  Pool& memory_pool() noexcept { return memory_; }

  explicit Device(std::uint8_t ordinal);

 private:
  CUfunction function(std::string_view name);

  std::uint8_t ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUuuid uuid_{};
  Board* board_;
  Board* board_on_gpu_ = nullptr;
  Pool memory_;

  std::mutex mutex_;
  std::vector<Stream> spare_streams_;
  std::mutex loading_;
  std::atomic<bool> is_loaded_{false};
  std::array<CUfunction, 4> functions_{};
  std::uint32_t* finished_blocks_ = nullptr;  // One for each line of the board.
};

/// Memory that kernels reach through a handle: pinned, or on a GPU.
class KernelMemory : Immovable {
 public:
  enum class Place : std::uint8_t { host, gpu };

  /// Host memory is zeroed.
  KernelMemory(Device& device, Place place, std::size_t size);
  ~KernelMemory() { pool_.give_after_rest(data_, size_); }

  template <class T = std::byte>
  [[nodiscard]] T* at(std::size_t offset = 0) const noexcept {
    return reinterpret_cast<T*>(data_ + offset);
  }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  Pool& pool_;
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

// Setting a GPU up.
#include "device/cuda/device.hpp"

#include <unistd.h>

#include <algorithm>

#include "engine/memory/mapping.hpp"
#include "engine/text.hpp"

extern "C" const char weft_kernel_image[];

namespace weft::detail::cuda {
namespace {

constexpr std::array<std::string_view, 4> kernel_names{kernels::CopyList::name, kernels::CopyPages::name,
                                                       kernels::Drain::name, kernels::Wait::name};
constinit std::atomic<std::uint32_t> lines_taken{0};

}  // namespace

SharedBoard shared_board() {
  struct Owner {
    pid_t process = ::getpid();
    Fd file = make_memory_file("weft-board", sizeof(Board));
    Mapping mapping = Mapping::of_file(file.get(), Mapping::Rights::read_write);
    Owner* parent = nullptr;
  };
  static constinit std::mutex mutex;
  static constinit Owner* owner = nullptr;
  const std::scoped_lock lock{mutex};
  // A child that was forked before CUDA started may still start it, and must not write to its parent's board.
  if (owner == nullptr || owner->process != ::getpid()) {
    owner = new Owner{.parent = owner};
    forbid_new_writers(owner->file.get());
  }
  return {reinterpret_cast<Board*>(owner->mapping.data()), owner->file.get()};
}

Pool& pinned_pool() {
  static Pool* const pool = new Pool;
  return *pool;
}

Device& Device::get(std::uint8_t ordinal) { return for_device<Device>(ordinal); }

Device::Device(std::uint8_t ordinal) : ordinal_(ordinal), board_(shared_board().board) {
  const Driver& cuda = driver();
  check(cuda.cuDeviceGet(&device_, ordinal), "find the GPU");
  check(cuda.cuDeviceGetUuid(&uuid_, device_), "identify the GPU");
  check(cuda.cuDevicePrimaryCtxRetain(&context_, device_), "open the GPU's primary context");
  const InContext in{context_};
  static constinit bool is_registered = false;  // Under the lock of `for_device`.
  if (!is_registered) {
    check(cuda.cuMemHostRegister(board_, sizeof(Board), CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "pin shared memory");
  }
  is_registered = true;
  CUdeviceptr address = 0;
  check(cuda.cuMemHostGetDevicePointer(&address, board_, 0), "map shared memory for the GPU");
  board_on_gpu_ = reinterpret_cast<Board*>(pointer_to(address));
}

void Device::load_kernels() {
  // Acquire and release: publishes the functions.
  if (is_loaded_.load(std::memory_order_acquire)) return;
  const std::scoped_lock lock{loading_};
  if (is_loaded_) return;
  const InContext in{context_};
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, static_cast<const char*>(weft_kernel_image)),
        "load Weft's kernels (is the driver older than the toolkit, or this GPU not in WEFT_CUDA_ARCHITECTURES?)");
  for (std::size_t index = 0; index < kernel_names.size(); ++index)
    check(driver().cuModuleGetFunction(&functions_[index], module, std::string{kernel_names[index]}.c_str()),
          "load a kernel");
  finished_blocks_ = reinterpret_cast<std::uint32_t*>(take_zeroed_memory(Board::capacity * sizeof(std::uint32_t)));
  is_loaded_.store(true, std::memory_order_release);
}

CUfunction Device::function(std::string_view name) {
  load_kernels();
  return functions_.at(static_cast<std::size_t>(std::ranges::find(kernel_names, name) - kernel_names.begin()));
}

Stream Device::take_stream() {
  Stream stream;
  if (const std::scoped_lock lock{mutex_}; !spare_streams_.empty()) {
    stream = spare_streams_.back();
    spare_streams_.pop_back();
    return stream;
  }
  const InContext in{context_};
  // The highest priority, so that a copy's blocks go ahead of those of a model that are still waiting for an SM.
  int lowest = 0;
  int highest = 0;
  check(driver().cuCtxGetStreamPriorityRange(&lowest, &highest), "ask for stream priorities");
  check(driver().cuStreamCreateWithPriority(&stream.handle, CU_STREAM_NON_BLOCKING, highest), "make a stream");
  stream.line = lines_taken++;
  if (stream.line < Board::capacity) return stream;
  make_error(Errc::limit_exceeded, "a process has at most ", Board::capacity,
             " streams of Weft's at once, three for each worker and GPU")
      .raise();
}

void Device::give(const Stream& stream) {
  const std::scoped_lock lock{mutex_};
  spare_streams_.push_back(stream);
}

std::uint64_t* Device::count_of(const Stream& stream) const noexcept {
  return &board_on_gpu_->lines[stream.line].count;
}

Ticket Device::mark(Stream& stream) {
  check(driver().cuStreamWriteValue64(stream.handle, address_of(count_of(stream)), stream.count + 1, 0),
        "mark the end of a copy");
  return Board::ticket(stream.line, ++stream.count);
}

void Device::write_off(const Stream& stream) noexcept {
  std::atomic_ref{board_->lines[stream.line].count} = stream.count;
}

std::byte* Device::take_pinned(std::size_t size) {
  return pinned_pool().take(size, [&](std::size_t slab) {
    const InContext in{context_};
    void* data = nullptr;
    check(driver().cuMemHostAlloc(&data, slab, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
          "allocate pinned memory");
    return static_cast<std::byte*>(data);
  });
}

std::byte* Device::take_memory(std::size_t size) {
  return memory_.take(size, [&](std::size_t slab) {
    const InContext in{context_};
    CUdeviceptr address = 0;
    check(driver().cuMemAlloc(&address, slab), "allocate GPU memory");
    return pointer_to(address);
  });
}

std::byte* Device::take_zeroed_memory(std::size_t size) {
  const KernelMemory zeros{*this, KernelMemory::Place::host, size};
  std::byte* memory = take_memory(size);
  const Stream stream = take_stream();
  const InContext in{context_};
  check(driver().cuMemcpyAsync(address_of(memory), address_of(zeros.at()), size, stream.handle), "clear GPU memory");
  check(driver().cuStreamSynchronize(stream.handle), "clear GPU memory");
  give(stream);
  return memory;
}

KernelMemory::KernelMemory(Device& device, Place place, std::size_t size)
    : pool_(place == Place::host ? pinned_pool() : device.memory_pool()),
      data_(place == Place::host ? device.take_pinned(size) : device.take_memory(size)),
      size_(size) {
  if (place == Place::host) std::memset(data_, 0, size);
}

}  // namespace weft::detail::cuda

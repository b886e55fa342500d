// Setting a GPU up.
#include "device/cuda/device.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "device/cuda/detour.hpp"
#include "engine/memory/mapping.hpp"
#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

extern "C" const char weft_kernel_image[];

namespace weft::detail::cuda {
namespace {

constexpr std::array<std::string_view, 4> kernel_names{kernels::CopyList::name, kernels::CopyPages::name,
                                                       kernels::Drain::name, kernels::Wait::name};
constinit std::atomic<std::uint32_t> lines_taken{0};

/// Where the current context's GPU finds this shared memory.
template <class T>
T* map_for_gpu(T* shared, bool& is_pinned) {
  if (!is_pinned) {
    check(driver().cuMemHostRegister(shared, sizeof(T), CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "pin shared memory");
  }
  is_pinned = true;
  CUdeviceptr address = 0;
  check(driver().cuMemHostGetDevicePointer(&address, shared, 0), "map shared memory for the GPU");
  return reinterpret_cast<T*>(pointer_to(address));
}

}  // namespace

SharedBoard shared_board() {
  struct Owner {
    pid_t process = ::getpid();
    Fd file = make_memory_file("weft-board", sizeof(CompletionBoard));
    Mapping mapping = Mapping::of_file(file.get(), Mapping::Rights::read_write);
    Fd vetoes_file = make_memory_file("weft-vetoes", sizeof(Vetoes));
    Mapping vetoes = Mapping::of_file(vetoes_file.get(), Mapping::Rights::read_write);
    Owner* parent = nullptr;
  };
  static constinit ProcessMutex mutex;
  static constinit Owner* owner = nullptr;
  const std::scoped_lock lock{mutex};
  // A child that was forked before CUDA started may still start it, and must not write to its parent's board.
  if (owner == nullptr || owner->process != ::getpid()) {
    owner = new Owner{.parent = owner};
    forbid_new_writers(owner->file);
  }
  return {reinterpret_cast<CompletionBoard*>(owner->mapping.data()), owner->file.get(),
          reinterpret_cast<Vetoes*>(owner->vetoes.data()), owner->vetoes_file.get()};
}

KernelSet KernelSet::load(CUdevice device) {
  KernelSet set;
  CUresult result = driver().cuModuleLoadData(&set.module, static_cast<const char*>(weft_kernel_image));
  for (std::size_t index = 0; index < kernel_names.size() && result == CUDA_SUCCESS; ++index)
    result = driver().cuModuleGetFunction(&set.functions[index], set.module, std::string{kernel_names[index]}.c_str());
  if (result == CUDA_SUCCESS) return set;
  const std::string what = concat(
      "load Weft's kernels for compute capability ", attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      ".", attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      " (is the driver older than the toolkit, or this GPU not in WEFT_CUDA_ARCHITECTURES?)");
  failure_of(result, what.c_str()).raise();
}

Device& Device::get(std::uint8_t ordinal) { return for_device<Device>(ordinal); }

Device::Device(std::uint8_t ordinal) : ordinal_(ordinal), board_(shared_board().board) {
  const Driver& cuda = driver();
  check(cuda.cuDeviceGet(&device_, ordinal), "find the GPU");
  check(cuda.cuDeviceGetUuid(&uuid_, device_), "identify the GPU");
  sm_count_ = static_cast<std::uint64_t>(std::max(attribute_of(device_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), 1));
  check(cuda.cuDevicePrimaryCtxRetain(&context_, device_), "open the GPU's primary context");
  const InContext in{context_};
  static constinit std::array<bool, 2> are_pinned{};  // Under the lock of `for_device`.
  board_on_gpu_ = map_for_gpu(board_, are_pinned[0]);
  vetoes_on_gpu_ = map_for_gpu(shared_board().vetoes, are_pinned[1]);
}

CUcontext Device::auxiliary_context() noexcept {
  std::call_once(making_auxiliary_, [this] {
    const Driver& cuda = driver();
    const InContext in{context_};
    CUcontext made = nullptr;
    if (cuda.create_context == nullptr || cuda.create_context(&made, nullptr, 0, device_) != CUDA_SUCCESS) return;
    // Weft's kernels need none of these, which are half of a context's memory.
    for (const CUlimit limit : {CU_LIMIT_STACK_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE}) {
      if (cuda.cuCtxSetLimit != nullptr) cuda.cuCtxSetLimit(limit, 0);
    }
    cuda.cuCtxPopCurrent(&auxiliary_);
  });
  return auxiliary_;
}

bool Device::is_short_of_work_queues() noexcept {
  // The driver has read it by the time that there is GPU memory to move.
  return made_once([] {
    const char* value = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");  // NOLINT(concurrency-mt-unsafe): Weft sets none.
    return value != nullptr && (std::string_view{value} == "1" || std::string_view{value} == "2");
  });
}

void Device::load(Loaded& set, CUcontext context, Stream::Kind kind) {
  constexpr std::size_t size = CompletionBoard::capacity * sizeof(kernels::BlockCounts);
  const std::scoped_lock lock{set.loading};
  if (set.is_loaded || context == nullptr) return;
  const InContext in{context};
  static_cast<KernelSet&>(set) = KernelSet::load(device_);
  CUdeviceptr counts = 0;
  check(driver().cuMemAlloc(&counts, size), "allocate GPU memory");
  clear(counts, size, kind);
  set.block_counts = reinterpret_cast<kernels::BlockCounts*>(pointer_to(counts));
  set.is_loaded = true;
  board_->has_kernels = 1;
}

void Device::load_kernels() {
  if (primary_kernels_.is_loaded) return;
  if (is_short_of_work_queues()) load_auxiliary_kernels();
  load(primary_kernels_, context_, Stream::Kind::primary);
}

void Device::load_auxiliary_kernels() {
  if (!auxiliary_kernels_.is_loaded) load(auxiliary_kernels_, auxiliary_context(), Stream::Kind::auxiliary);
}

std::optional<Stream::Kind> Device::kind_for_kernels(bool needs_primary, bool is_detour) noexcept {
  if (is_detour) static_cast<void>(attempt([&] { load_auxiliary_kernels(); }));
  if (!needs_primary && auxiliary_kernels_.is_loaded &&
      (is_detour || is_short_of_work_queues() || !primary_kernels_.is_loaded))
    return Stream::Kind::auxiliary;
  return primary_kernels_.is_loaded ? std::optional{Stream::Kind::primary} : std::nullopt;
}

/// On an H100, 8 blocks fill PCIe. The GPU's own memory takes half of each SM's threads. The same threads on fewer SMs,
/// through a green context, reached only 82 to 89% of a plain copy, where these reach 94%.
std::uint64_t Device::most_blocks(GpuMove move, const Config& config) const noexcept {
  if (config.copy_blocks) return *config.copy_blocks;
  return is_over_pcie(move) ? std::clamp<std::uint64_t>(sm_count_ / 4, 1, 32) : 4 * sm_count_;
}

const KernelSet& Device::kernels_for(Stream::Kind kind) {
  if (kind == Stream::Kind::auxiliary) return auxiliary_kernels_;
  load_kernels();
  return primary_kernels_;
}

void Device::launch(const KernelSet& set, std::string_view name, CUstream stream, std::uint64_t blocks,
                    std::uint32_t threads, void* arguments) {
  const auto index = static_cast<std::size_t>(std::ranges::find(kernel_names, name) - kernel_names.begin());
  check(driver().cuLaunchKernel(set.functions.at(index), static_cast<unsigned>(blocks), 1, 1, threads, 1, 1, 0, stream,
                                &arguments, nullptr),
        "launch a kernel");
}

Stream Device::take_stream(Stream::Kind kind) {
  {
    const std::scoped_lock lock{mutex_};
    if (const auto spare = std::ranges::find(spare_streams_, kind, &Stream::kind); spare != spare_streams_.end()) {
      const Stream stream = *spare;
      spare_streams_.erase(spare);
      return stream;
    }
  }
  Stream stream{.kind = kind, .context = kind == Stream::Kind::auxiliary ? auxiliary_ : context_};
  const InContext in{stream.context};
  check(driver().cuStreamCreateWithPriority(&stream.handle, CU_STREAM_NON_BLOCKING, 0), "make a stream");
  stream.line = lines_taken++;
  if (stream.line < CompletionBoard::capacity) return stream;
  make_error(Errc::limit_exceeded, "a process has at most ", CompletionBoard::capacity,
             " streams of Weft's at once, a few for each worker and GPU")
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
  return CompletionBoard::ticket(stream.line, ++stream.count);
}

void Device::write_off(const Stream& stream) noexcept {
  std::atomic_ref{board_->lines[stream.line].count} = stream.count;
}

std::byte* Device::take_pinned(std::size_t size) {
  return pinned_pool().take(size, [&](std::size_t slab) {
    const PrimaryTurn turn;
    const InContext in{turn ? context_ : context_for_waiting()};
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
  std::byte* memory = take_memory(size);
  clear(address_of(memory), size, Stream::Kind::primary);
  return memory;
}

void Device::clear(CUdeviceptr address, std::size_t size, Stream::Kind kind) {
  const Stream stream = take_stream(kind);
  const InContext in{stream.context};
  check(driver().cuMemsetD8Async(address, 0, size, stream.handle), "clear GPU memory");
  check(driver().cuStreamSynchronize(stream.handle), "clear GPU memory");
  give(stream);
}

KernelMemory::KernelMemory(Device& device, Place place, std::size_t size)
    : pool_(place == Place::host ? pinned_pool() : device.memory_pool()),
      data_(place == Place::host ? device.take_pinned(size) : device.take_memory(size)),
      size_(size) {
  if (place == Place::host) std::memset(data_, 0, size);
}

}  // namespace weft::detail::cuda

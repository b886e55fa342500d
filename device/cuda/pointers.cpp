// Telling GPU memory from host memory, and one allocation from the next at the same address.
#include "device/cuda/pointers.hpp"

#include <pthread.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "device/cuda/device.hpp"
#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::cuda {
namespace {

/// Asking the driver takes 200 ns, as long as a whole small message does. Most of those lie in the program's own
/// data, in the heap that follows it, or on the caller's stack.
bool is_plainly_host(std::uintptr_t address) noexcept {
  struct Stack {
    std::uintptr_t start;
    std::size_t size;
  };
  // In the shared library, any other model costs a call.
  [[gnu::tls_model("initial-exec")]] static thread_local const Stack stack = [] {
    pthread_attr_t attributes;
    void* start = nullptr;
    std::size_t size = 0;
    if (::pthread_getattr_np(::pthread_self(), &attributes) != 0) return Stack{};
    ::pthread_attr_getstack(&attributes, &start, &size);
    ::pthread_attr_destroy(&attributes);
    // An unlimited stack is said to reach down to the next mapping, and more may come to lie in between.
    const std::size_t sure = std::min(size, 8 * mib);
    return Stack{reinterpret_cast<std::uintptr_t>(start) + size - sure, sure};
  }();
  const std::uintptr_t program = made_once([] { return ::getauxval(AT_PHDR); });
  // A program that was started through the dynamic loader has its heap far away, with other mappings in between.
  constexpr std::uintptr_t most_adjacent = std::uintptr_t{1} << 40U;
  const std::uintptr_t span = reinterpret_cast<std::uintptr_t>(::sbrk(0)) - program;
  return address - stack.start < stack.size || (program != 0 && span < most_adjacent && address - program < span);
}

/// The driver has forgotten a freed buffer, so only the kernel can tell it from host memory. This call reads its
/// argument before it finds the request to be nonsense, and so changes nothing.
bool is_readable(std::uintptr_t address) noexcept {
  constexpr std::size_t word = 8;
  const int before = errno;
  const bool is_fault = ::syscall(SYS_rt_sigprocmask, -1, address / word * word, nullptr, word) != 0 && errno == EFAULT;
  errno = before;
  return !is_fault;
}

template <class... Values>
CUresult query(const void* pointer, std::array<CUpointer_attribute, sizeof...(Values)> attributes,
               Values&... values) noexcept {
  std::array<void*, sizeof...(Values)> places{static_cast<void*>(&values)...};
  return driver().cuPointerGetAttributes(sizeof...(Values), attributes.data(), places.data(), address_of(pointer));
}

bool is_exportable(const PointerFacts& facts) noexcept {
  return (facts.handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
}

Sharing sharing_of_virtual(const PointerFacts& facts) noexcept {
  if (is_exportable(facts)) return Sharing::virtual_memory;
  return (facts.handle_types & CU_MEM_HANDLE_TYPE_FABRIC) != 0 ? Sharing::fabric : Sharing::private_virtual_memory;
}

Error too_long(const std::byte* data, std::size_t size, const GpuAllocation& allocation) {
  return make_error(Errc::out_of_bounds, "has ", size, " bytes, but its allocation on GPU ", allocation.device,
                    " ends after ", allocation.base + allocation.size - data, ".");
}

/// A range of virtual memory may run through many physical allocations, as PyTorch's expandable segments do.
Result<GpuAllocation> identify_virtual(const std::byte* data, std::size_t size, GpuAllocation run, PointerFacts facts) {
  run.base = pointer_to(facts.mapping_base);
  run.size = facts.mapping_size;
  run.sharing = sharing_of_virtual(facts);
  while (!fits(static_cast<std::uint64_t>(data - run.base), size, run.size)) {
    facts = PointerFacts::of(run.base + run.size);
    if (facts.memory_type != CU_MEMORYTYPE_DEVICE || facts.ordinal != run.device || facts.mapping_size == 0 ||
        facts.context != nullptr || facts.pool != nullptr) {
      return too_long(data, size, run);
    }
    if (sharing_of_virtual(facts) != run.sharing) run.sharing = Sharing::private_virtual_memory;
    run.size += facts.mapping_size;
    run.last_buffer = facts.buffer;
    // The driver counts its ids up from 1, so one with the top bit set is none of them.
    run.id = (std::rotl(run.id * 0x9e3779b97f4a7c15U, 29) + facts.buffer) | std::uint64_t{1} << 63U;
  }
  return run;
}

}  // namespace

PointerFacts PointerFacts::of(const void* pointer) noexcept {
  PointerFacts facts;
  query(pointer,
        {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_BUFFER_ID,
         CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
         CU_POINTER_ATTRIBUTE_MAPPING_SIZE, CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
         CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE},
        facts.memory_type, facts.ordinal, facts.buffer, facts.base, facts.size, facts.mapping_base, facts.mapping_size,
        facts.context, facts.pool, facts.handle_types, facts.is_ipc_capable);
  return facts;
}

std::uint64_t buffer_at(const std::byte* place) noexcept {
  unsigned long long buffer = 0;
  query(place, {CU_POINTER_ATTRIBUTE_BUFFER_ID}, buffer);
  return buffer;
}

bool is_reached_from_current_context(const std::byte* place) noexcept {
  CUdeviceptr address = 0;
  query(place, {CU_POINTER_ATTRIBUTE_DEVICE_POINTER}, address);
  return address == address_of(place);
}

std::optional<PinnedRange> find_pinned(const void* pointer) noexcept {
  const PointerFacts facts = PointerFacts::of(pointer);
  if (facts.memory_type != CU_MEMORYTYPE_HOST || facts.context == nullptr) return std::nullopt;
  const auto ordinal = static_cast<std::uint8_t>(facts.ordinal);
  const Result<CUcontext> primary = attempt([&] { return Device::get(ordinal).context(); });
  if (!primary || *primary != facts.context) return std::nullopt;
  // The GPU may know write-combined or registered memory by another address.
  const InContext in{facts.context};
  CUdeviceptr address = 0;
  driver().cuMemHostGetDevicePointer(&address, const_cast<void*>(pointer), 0);
  if (address != address_of(pointer)) return std::nullopt;
  return PinnedRange{pointer_to(facts.base), facts.size, ordinal};
}

bool is_host(const void* pointer) noexcept {
  if (is_plainly_host(address_of(pointer))) return true;
  unsigned type = 0;
  unsigned is_managed = 0;
  const CUresult result =
      query(pointer, {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED}, type, is_managed);
  if (result == CUDA_ERROR_NOT_INITIALIZED) return true;
  return type != 0 ? type != CU_MEMORYTYPE_DEVICE || is_managed != 0 : is_readable(address_of(pointer));
}

Result<GpuAllocation> identify(const std::byte* data, std::size_t size) {
  const PointerFacts facts = PointerFacts::of(data);
  if (facts.memory_type != CU_MEMORYTYPE_DEVICE)
    return make_error(Errc::invalid_argument,
                      "is neither host nor GPU memory: it has been freed, or was never allocated.");
  const GpuAllocation allocation{.base = pointer_to(facts.base),
                                 .size = facts.size,
                                 .id = facts.buffer,
                                 .first_buffer = facts.buffer,
                                 .last_buffer = facts.buffer,
                                 .device = static_cast<std::uint8_t>(facts.ordinal),
                                 .sharing = facts.pool != nullptr
                                                ? (is_exportable(facts) ? Sharing::pool : Sharing::private_pool)
                                                : (facts.is_ipc_capable != 0 ? Sharing::ipc : Sharing::other)};
  if (facts.context == nullptr && facts.pool == nullptr) return identify_virtual(data, size, allocation, facts);
  if (!fits(static_cast<std::uint64_t>(data - allocation.base), size, allocation.size))
    return too_long(data, size, allocation);
  const Result<CUcontext> primary = attempt([&] { return Device::get(allocation.device).context(); });
  if (!primary) return make_error(code_of(primary.failure()), "lies on a GPU that is not usable: ", primary.message());
  if (facts.context == nullptr || facts.context == *primary) return allocation;
  return make_error(
      Errc::invalid_argument,
      "belongs to a CUDA context that is not its GPU's primary one, which is the only one that Weft uses.");
}

bool is_whole(const GpuAllocation& allocation) noexcept {
  if (allocation.last_buffer == allocation.first_buffer) return buffer_at(allocation.base) == allocation.first_buffer;
  const Result<GpuAllocation> now = identify(allocation.base, allocation.size);
  return now && now->id == allocation.id;
}

bool is_intact(const GpuAllocation& allocation) noexcept {
  if (allocation.size <= most_walked || allocation.last_buffer == allocation.first_buffer) return is_whole(allocation);
  // A tensor in an expandable segment shares its ends with its neighbours, so freeing it may unmap only its middle.
  return buffer_at(allocation.base) == allocation.first_buffer &&
         buffer_at(allocation.base + allocation.size / 2) != 0 &&
         buffer_at(allocation.base + allocation.size - 1) == allocation.last_buffer;
}

}  // namespace weft::detail::cuda

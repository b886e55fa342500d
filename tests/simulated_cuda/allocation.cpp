// The ways to get memory, to share it with another process, and to give it back.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <string>
#include <thread>
#include <utility>

#include "address_space.hpp"
#include "streams.hpp"

using namespace weft::simulated;

namespace {

constexpr std::size_t granularity = 2 << 20;
constexpr std::size_t capacity = std::size_t{16} << 30;
constexpr auto by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
std::atomic<bool> refuses_virtual_memory{false};

/// Guarded by the address space's mutex.
struct Handles {
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> retained;  ///< One entry for each reference.
  std::list<CUmemPoolHandle_st> pools;
  std::array<CUmemoryPool, device_count> default_pools{};
};

CUmemGenericAllocationHandle retain(const std::shared_ptr<Physical>& physical) {
  return the<Handles>().retained.emplace(reinterpret_cast<std::uintptr_t>(physical.get()), physical)->first;
}

auto retained(CUmemGenericAllocationHandle handle) {
  require(the<Handles>().retained.contains(handle));
  return the<Handles>().retained.find(handle);
}

CUmemoryPool make_pool(const std::shared_ptr<Physical>& identity) {
  return &the<Handles>().pools.emplace_back(CUmemPoolHandle_st{identity, bit_of(identity->device)});
}

/// NVIDIA's driver has been seen to crash when two threads export, import or close shared pools at once. This one
/// always does, and takes long enough over each call for them to meet.
CUresult alone_with_pools(const std::function<CUresult()>& make_call) {
  static std::atomic<bool> is_busy{false};
  if (is_busy.exchange(true)) {
    std::fputs("simulated CUDA: two threads export, import or close shared pools at once\n", stderr);
    std::abort();
  }
  std::this_thread::sleep_for(std::chrono::microseconds{300});
  const CUresult result = make_call();
  is_busy = false;
  return result;
}

template <class Body>
CUresult change_shared_pools(Body body) {
  return alone_with_pools([&] { return change(body); });
}

bool is_imported_from_pool(CUdeviceptr address) {
  const std::shared_lock lock{the<AddressSpace>().mutex};
  const Mapping* mapping = the<AddressSpace>().find(address);
  return mapping != nullptr && mapping->origin == Origin::pool && mapping->openings > 0;
}

CUdeviceptr allocate(AddressSpace& space, Mapping mapping, int device) {
  require(mapping.size <= capacity, CUDA_ERROR_OUT_OF_MEMORY);
  mapping.physical = std::make_shared<Physical>(mapping.size, device, 0);
  const Mapping& made = space.map(space.reserve(mapping.size), mapping);
  std::memset(made.bytes, 0xcd, std::min<std::size_t>(made.size, 256 << 10));  // New memory is not zeroed.
  return made.address;
}

CUdeviceptr allocate_on_host(AddressSpace& space, Origin origin, std::size_t size) {
  CUcontext context = &current();
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(pages != MAP_FAILED, size == 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_OUT_OF_MEMORY);
  return space.map(reinterpret_cast<CUdeviceptr>(pages), {origin, size, context}).address;
}

void release(AddressSpace& space, CUdeviceptr address, bool (*is_right_kind)(const Mapping&)) {
  Mapping* mapping = space.find(address);
  require(mapping != nullptr && mapping->address == address && is_right_kind(*mapping));
  // The imports of a pool's allocation are not counted: the first free ends them all.
  if (mapping->openings > 1 && mapping->origin != Origin::pool) {
    --mapping->openings;
    return;
  }
  if (mapping->physical) space.give_back(address);
  space.unmap(*mapping);
}

CUresult release_when_idle(CUdeviceptr address, bool (*is_right_kind)(const Mapping&)) {
  if (const CUresult result = call_in_context(finish_all); result != CUDA_SUCCESS) return result;
  return change([&](AddressSpace& space) { release(space, address, is_right_kind); });
}

/// It waits for the context that has the mapping, and locks the current one.
CUresult release_with_context_locked(CUdeviceptr address, bool (*is_right_kind)(const Mapping&)) {
  CUcontext owner = nullptr;
  CUresult result = change([&](AddressSpace& space) {
    require(space.find(address) != nullptr && is_right_kind(*space.find(address)));
    owner = space.find(address)->context;
  });
  if (result == CUDA_SUCCESS) result = call([&] { finish_all_and_block_launches(*owner); });
  return result != CUDA_SUCCESS ? result : change([&](auto& space) { release(space, address, is_right_kind); });
}

bool is_freeable(const Mapping& mapping) {
  return mapping.origin == Origin::pool || mapping.origin == Origin::managed ||
         (mapping.origin == Origin::plain && mapping.openings == 0);
}

/// The inside of an IPC or fabric handle, and of a pool's exported pointer.
struct Ticket {
  int process;
  int descriptor;
  std::uint64_t inode;
  std::uint64_t size;
  std::uint64_t pool_inode;
};

template <class Handle>
void write_ticket(Handle* handle, const Mapping& mapping) {
  require(mapping.openings == 0);
  const Ticket ticket{getpid(), mapping.physical->descriptor, mapping.physical->inode, mapping.size,
                      mapping.pool != nullptr ? mapping.pool->identity->inode : 0};
  *handle = {};
  std::memcpy(handle, &ticket, sizeof ticket);
}

std::shared_ptr<Physical> open_physical(const Ticket& ticket) {
  const std::string path = "/proc/" + std::to_string(ticket.process) + "/fd/" + std::to_string(ticket.descriptor);
  auto physical = std::make_shared<Physical>(open(path.c_str(), O_RDWR | O_CLOEXEC));
  require(physical->inode == ticket.inode, CUDA_ERROR_INVALID_HANDLE);  // Or it has been freed.
  return physical;
}

Mapping& open_ticket(AddressSpace& space, const void* handle, Mapping mapping) {
  Ticket ticket{};
  std::memcpy(&ticket, handle, sizeof ticket);
  require(ticket.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  require(ticket.pool_inode == (mapping.pool != nullptr ? mapping.pool->identity->inode : 0));
  for (auto& [address, known] : space.mappings) {
    if (known.openings == 0 || known.physical->inode != ticket.inode) continue;
    if (known.context != mapping.context || known.pool != mapping.pool) continue;
    ++known.openings;
    return known;
  }
  mapping.physical = open_physical(ticket);
  mapping.size = ticket.size;
  mapping.openings = 1;
  return space.map(space.reserve(mapping.size), mapping);
}

void export_file(void* descriptor, const Physical& physical, CUmemAllocationHandleType type) {
  require((physical.handle_types & type) != 0);
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    const Ticket ticket{getpid(), physical.descriptor, physical.inode, physical.size, 0};
    std::memcpy(descriptor, &ticket, sizeof ticket);
    return;
  }
  *static_cast<int*>(descriptor) = fcntl(physical.descriptor, F_DUPFD_CLOEXEC, 0);
  require(*static_cast<int*>(descriptor) >= 0, CUDA_ERROR_OUT_OF_MEMORY);
}

std::shared_ptr<Physical> import_file(void* descriptor, CUmemAllocationHandleType type) {
  if (Ticket ticket{}; type == CU_MEM_HANDLE_TYPE_FABRIC) {
    std::memcpy(&ticket, descriptor, sizeof ticket);
    return open_physical(ticket);
  }
  require(type == by_descriptor);
  return std::make_shared<Physical>(
      fcntl(static_cast<int>(reinterpret_cast<std::intptr_t>(descriptor)), F_DUPFD_CLOEXEC, 0));
}

void set_access(unsigned& access, const CUmemAccessDesc* rights, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const unsigned bit = bit_of(rights[i].location.id);
    access = rights[i].flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ? access & ~bit : access | bit;
  }
}

/// The range must be made of whole mappings of virtual memory.
template <class Body>
CUresult change_each(CUdeviceptr address, std::size_t size, Body body) {
  return change([&](AddressSpace& space) {
    for (const CUdeviceptr end = address + size; address < end;) {
      Mapping& mapping = space.get(address, Origin::virtual_memory);
      require(mapping.address == address && mapping.size <= end - address);
      address += mapping.size;
      body(space, mapping);
    }
  });
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return change([&](auto& space) { *address = allocate(space, {Origin::plain, size, &current()}, current().device); });
}
CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned /*flags*/) {
  return change([&](auto& space) { *address = allocate_on_host(space, Origin::managed, size); });
}
CUresult cuMemFree(CUdeviceptr address) {
  const auto free_it = [&] { return release_when_idle(address, is_freeable); };
  return is_imported_from_pool(address) ? alone_with_pools(free_it) : free_it();
}

/// What other processes hold counts only where this one has it mapped.
CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return change([&](AddressSpace& space) {
    *free = *total = capacity;
    for (const auto& [address, mapping] : space.mappings) {
      if (mapping.physical && mapping.physical->device == current().device) *free -= mapping.size;
    }
  });
}

CUresult cuMemHostAlloc(void** pointer, std::size_t size, unsigned /*flags*/) {
  if (const CUresult result = call(pass_launch_lock); result != CUDA_SUCCESS) return result;
  return change(
      [&](auto& space) { *pointer = reinterpret_cast<void*>(allocate_on_host(space, Origin::pinned, size)); });
}
CUresult cuMemFreeHost(void* pointer) {
  return release_when_idle(reinterpret_cast<CUdeviceptr>(pointer), [](const Mapping& mapping) {
    return mapping.origin == Origin::pinned && !mapping.is_registered;
  });
}
CUresult cuMemHostRegister(void* pointer, std::size_t size, unsigned /*flags*/) {
  return change([&](AddressSpace& space) {
    const auto address = reinterpret_cast<CUdeviceptr>(pointer);
    require(address != 0 && size > 0);
    require(!space.find(address) && space.mappings.lower_bound(address) == space.mappings.lower_bound(address + size),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    space.map(address, {.origin = Origin::pinned, .size = size, .context = &current(), .is_registered = true});
  });
}
CUresult cuMemHostUnregister(void* pointer) {
  return release_with_context_locked(reinterpret_cast<CUdeviceptr>(pointer),
                                     [](const Mapping& mapping) { return mapping.is_registered; });
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned /*flags*/) {
  return change([&](AddressSpace& space) {
    current();
    *address = reinterpret_cast<CUdeviceptr>(pointer);
    space.get(*address, Origin::pinned);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return change([&](AddressSpace& space) {
    current();
    write_ticket(handle, space.get(address, Origin::plain));
  });
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  return change([&](AddressSpace& space) {
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    Mapping& mapping = open_ticket(space, &handle, {Origin::plain, 0, &current()});
    mapping.access = bit_of(current().device);
    *address = mapping.address;
  });
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return release_with_context_locked(
      address, [](const Mapping& mapping) { return mapping.origin == Origin::plain && mapping.openings > 0; });
}

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call([&] { *size = granularity; });
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  return change([&](auto&) {
    require(!refuses_virtual_memory, CUDA_ERROR_OUT_OF_MEMORY);
    require(size > 0 && size % granularity == 0 && bit_of(properties->location.id) != 0);
    *handle = retain(std::make_shared<Physical>(size, properties->location.id, properties->requestedHandleTypes));
  });
}
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const CUresult result =
      change([&](AddressSpace& space) { *handle = retain(space.get(address, Origin::virtual_memory).physical); });
  if (result != CUDA_SUCCESS) return result;
  // The real driver crashes in the export that follows if another thread unmaps the memory meanwhile.
  std::this_thread::sleep_for(std::chrono::microseconds{300});
  return change([&](AddressSpace& space) {
    if (space.find(address) != nullptr) return;
    std::fputs("simulated driver: memory was unmapped while it was being exported\n", stderr);
    std::abort();
  });
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return change([&](auto&) { the<Handles>().retained.erase(retained(handle)); });
}
CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long /*flags*/) {
  return change([&](auto&) { export_file(descriptor, *retained(handle)->second, type); });
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return change([&](auto&) { *handle = retain(import_file(descriptor, type)); });
}
CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/, CUdeviceptr /*wish*/,
                             unsigned long long /*flags*/) {
  return change([&](AddressSpace& space) {
    require(size % granularity == 0);
    *address = space.reserve(size);
  });
}
CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return change([&](AddressSpace& space) {
    require(space.reservation_at(address) == std::pair{address, size});
    require(space.mappings.lower_bound(address) == space.mappings.lower_bound(address + size));
    space.give_back(address);
  });
}
CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  return change([&](AddressSpace& space) {
    const auto [start, length] = space.reservation_at(address);
    require(address + size <= start + length && (address - start) % granularity == 0);
    require(!space.find(address) && space.mappings.lower_bound(address) == space.mappings.lower_bound(address + size));
    require(offset == 0 && size == retained(handle)->second->size, CUDA_ERROR_NOT_SUPPORTED);
    space.map(address, {Origin::virtual_memory, size, nullptr, retained(handle)->second});
  });
}
CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return change_each(address, size, [](AddressSpace& space, Mapping& mapping) { space.unmap(mapping); });
}
CUresult cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* rights, std::size_t count) {
  return change_each(address, size, [&](auto&, Mapping& mapping) { set_access(mapping.access, rights, count); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return change([&](auto&) {
    *pool = make_pool(std::make_shared<Physical>(0, properties->location.id, properties->handleTypes));
  });
}
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return change([&](auto&) {
    bit_of(device);
    CUmemoryPool& known = the<Handles>().default_pools[static_cast<std::size_t>(device)];
    if (known == nullptr) known = make_pool(std::make_shared<Physical>(0, device, 0));
    *pool = known;
  });
}
/// Its allocations live on, so the record stays, and no later pool has its handle. An imported one must have none.
CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return change_shared_pools([&](AddressSpace& space) {
    require(pool->identity->descriptor >= 0);
    if (pool->imports > 0) {
      require(std::ranges::none_of(space.mappings, [&](const auto& entry) { return entry.second.pool == pool; }));
      if (--pool->imports > 0) return;
    }
    close(std::exchange(pool->identity->descriptor, -1));
  });
}
CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* rights, std::size_t count) {
  return change([&](auto&) { set_access(pool->access, rights, count); });
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, std::size_t size, CUmemoryPool pool, CUstream /*stream*/) {
  return change([&](auto& space) {
    current();
    *address = allocate(space, {.origin = Origin::pool, .size = size, .pool = pool}, pool->identity->device);
  });
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return call([&] {
    enqueue(stream, [=](auto&) {
      const CUresult result = change([&](AddressSpace& space) { release(space, address, is_freeable); });
      require(result == CUDA_SUCCESS, result);
    });
  });
}
CUresult cuMemPoolExportToShareableHandle(void* descriptor, CUmemoryPool pool, CUmemAllocationHandleType type,
                                          unsigned long long /*flags*/) {
  return change_shared_pools([&](auto&) { export_file(descriptor, *pool->identity, type); });
}
/// All imports of a pool have one handle.
CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool* pool, void* descriptor, CUmemAllocationHandleType type,
                                            unsigned long long /*flags*/) {
  return change_shared_pools([&](auto&) {
    const std::shared_ptr<Physical> identity = import_file(descriptor, type);
    auto& pools = the<Handles>().pools;
    const auto known = std::ranges::find_if(
        pools, [&](const auto& other) { return other.imports > 0 && other.identity->inode == identity->inode; });
    *pool = known != pools.end() ? &*known : make_pool(identity);
    ++(*pool)->imports;
  });
}
CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* data, CUdeviceptr address) {
  return change([&](AddressSpace& space) {
    const Mapping& mapping = space.get(address, Origin::pool);
    require(mapping.address == address && (mapping.pool->identity->handle_types & by_descriptor) != 0);
    write_ticket(data, mapping);
  });
}
CUresult cuMemPoolImportPointer(CUdeviceptr* address, CUmemoryPool pool, CUmemPoolPtrExportData* data) {
  return change_shared_pools([&](auto& space) {
    require(pool->identity->descriptor >= 0);
    *address = open_ticket(space, data, {.origin = Origin::pool, .size = 0, .pool = pool}).address;
  });
}

/// For tests: how many pools have been imported and not destroyed.
extern "C" unsigned simulated_cuda_imported_pools() {
  const std::shared_lock lock{the<AddressSpace>().mutex};
  return static_cast<unsigned>(
      std::ranges::count_if(the<Handles>().pools, [](const auto& pool) { return pool.imports > 0; }));
}

/// For tests: makes cuMemCreate find the GPU full.
extern "C" void simulated_cuda_refuse_virtual_memory(bool is_refused) { refuses_virtual_memory = is_refused; }

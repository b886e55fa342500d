// Mappings, and the checks on every access to them.
#include "address_space.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <span>

namespace weft::simulated {
namespace {

constexpr std::size_t page_size = 4096;
std::size_t in_pages(std::size_t size) { return (size + page_size - 1) / page_size * page_size; }

/// Without a descriptor, the range is only kept from other uses.
std::byte* map_pages(CUdeviceptr address, std::size_t size, int descriptor = -1) {
  const int flags = (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (address != 0 ? MAP_FIXED : 0);
  const int protection = descriptor < 0 ? PROT_NONE : PROT_READ | PROT_WRITE;
  void* pages = mmap(reinterpret_cast<void*>(address), size, protection, flags, descriptor, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<std::byte*>(pages);
}

[[noreturn]] void fault(Agent agent, CUdeviceptr address, std::size_t size, const char* why,
                        CUresult result = CUDA_ERROR_ILLEGAL_ADDRESS) {
  std::fprintf(stderr, "simulated CUDA: a %s touches %zu bytes at %#llx: %s\n",
               agent == Agent::kernel ? "kernel" : "copy", size, address, why);
  throw Failure{agent == Agent::caller ? CUDA_ERROR_INVALID_VALUE : result};
}

unsigned gpus_that_reach(const Mapping& mapping, const CUctx_st& context) {
  if (!mapping.physical) return ~0U;
  if (mapping.origin == Origin::pool) return mapping.pool->access;
  if (mapping.origin == Origin::virtual_memory) return mapping.access;
  const unsigned owner = bit_of(mapping.physical->device);
  if (mapping.openings > 0) return mapping.access;
  return (context.peers & owner) != 0 ? ~0U : owner;
}

/// As much of the range as one mapping holds. Only virtual memory may go on in the next one.
std::span<std::byte> first_piece(const CUctx_st& context, Agent agent, CUdeviceptr address, std::size_t size) {
  const Mapping* mapping = the<AddressSpace>().find(address);
  if (mapping == nullptr) {
    if (the<AddressSpace>().reservation_at(address).second != 0) fault(agent, address, size, "freed or unmapped");
    if (agent != Agent::caller) fault(agent, address, size, "neither GPU memory nor pinned");
    return {reinterpret_cast<std::byte*>(address), size};
  }
  if ((gpus_that_reach(*mapping, context) & (agent == Agent::kernel ? bit_of(context.device) : ~0U)) == 0) {
    fault(agent, address, size, "this GPU was not given access");
  }
  const std::size_t offset = address - mapping->address, left = mapping->size - offset;
  if (size > left && mapping->origin != Origin::virtual_memory) fault(agent, address, size, "past its allocation");
  return {mapping->bytes + offset, std::min(size, left)};
}

/// A GPU reads an aligned word whole, so a copy of a counter does not race with the atomics on it.
void move_bytes(std::span<std::byte> to, const std::byte* from) {
  std::uint64_t word = 0;
  if (to.size() == sizeof word && reinterpret_cast<std::uintptr_t>(from) % sizeof word == 0) {
    // Acquire: sees the data that a counter stands for.
    word = __atomic_load_n(reinterpret_cast<const std::uint64_t*>(from), __ATOMIC_ACQUIRE);
    from = reinterpret_cast<const std::byte*>(&word);
  }
  std::memmove(to.data(), from, to.size());
}

}  // namespace

Physical::Physical(std::size_t bytes, int on_device, unsigned types)
    : descriptor(memfd_create("simulated-cuda", MFD_CLOEXEC)),
      size(in_pages(bytes)),
      device(on_device),
      handle_types(types) {
  struct stat status{};
  require(ftruncate(descriptor, static_cast<off_t>(size) + device) == 0 && fstat(descriptor, &status) == 0,
          CUDA_ERROR_OUT_OF_MEMORY);
  inode = status.st_ino;
}

Physical::Physical(int opened) : descriptor(opened) {
  struct stat status{};
  require(fstat(descriptor, &status) == 0, CUDA_ERROR_INVALID_HANDLE);
  size = static_cast<std::size_t>(status.st_size) / page_size * page_size;
  device = static_cast<int>(static_cast<std::size_t>(status.st_size) - size);
  inode = status.st_ino;
}

Physical::~Physical() { close(descriptor); }

CUdeviceptr AddressSpace::reserve(std::size_t size) {
  require(size > 0);
  if (auto [first, last] = given_back.equal_range(in_pages(size)); first != last) {
    return given_back.extract(--last).mapped();
  }
  // The page behind it stays unmapped, so no two allocations touch.
  const auto address = reinterpret_cast<CUdeviceptr>(map_pages(0, in_pages(size) + page_size));
  reservations[address] = in_pages(size);
  return address;
}

void AddressSpace::give_back(CUdeviceptr address) { given_back.emplace(reservations.at(address), address); }

std::pair<CUdeviceptr, std::size_t> AddressSpace::reservation_at(CUdeviceptr address) const {
  const auto next = reservations.upper_bound(address);
  if (next == reservations.begin()) return {};
  const auto [start, size] = *std::prev(next);
  if (address - start >= size) return {};
  return {start, size};
}

Mapping& AddressSpace::map(CUdeviceptr address, Mapping mapping) {
  mapping.address = address;
  mapping.buffer_id = ++last_buffer_id;
  mapping.bytes = mapping.physical
                      ? map_pages(is_memory_open() ? address : 0, mapping.size, mapping.physical->descriptor)
                      : reinterpret_cast<std::byte*>(address);
  return mappings.emplace(address, std::move(mapping)).first->second;
}

void AddressSpace::unmap(const Mapping& mapping) {
  if (mapping.physical && is_memory_open()) {
    map_pages(mapping.address, mapping.size);
  } else if (!mapping.is_registered) {
    munmap(mapping.bytes, mapping.size);
  }
  mappings.erase(mappings.find(mapping.address));
}

Mapping* AddressSpace::find(CUdeviceptr address) {
  const auto next = mappings.upper_bound(address);
  if (next == mappings.begin()) return nullptr;
  Mapping& mapping = std::prev(next)->second;
  return address - mapping.address < mapping.size ? &mapping : nullptr;
}

Mapping& AddressSpace::get(CUdeviceptr address, Origin origin) {
  Mapping* mapping = find(address);
  require(mapping != nullptr && mapping->origin == origin);
  return *mapping;
}

bool is_reached(const Mapping& mapping, const CUctx_st& context) {
  return (gpus_that_reach(mapping, context) & bit_of(context.device)) != 0;
}

void copy(const CUctx_st& context, Agent agent, CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  const std::shared_lock lock{the<AddressSpace>().mutex};
  for (std::size_t done = 0; done < size;) {
    const auto source = first_piece(context, agent, from + done, size - done);
    const auto target = first_piece(context, agent, to + done, source.size());
    move_bytes(target, source.data());
    done += target.size();
  }
}

void fill(const CUctx_st& context, CUdeviceptr to, unsigned char value, std::size_t size) {
  const std::shared_lock lock{the<AddressSpace>().mutex};
  for (std::size_t done = 0; done < size;) {
    const auto target = first_piece(context, Agent::copy_engine, to + done, size - done);
    std::memset(target.data(), value, target.size());
    done += target.size();
  }
}

void* reach_bytes(const CUctx_st& context, const void* address, std::size_t size, std::size_t alignment) {
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  if (start % alignment != 0) fault(Agent::kernel, start, size, "misaligned", CUDA_ERROR_MISALIGNED_ADDRESS);
  const std::shared_lock lock{the<AddressSpace>().mutex};
  return first_piece(context, Agent::kernel, start, size).data();
}

}  // namespace weft::simulated

// What the GPUs can address: their own memory, and the host memory that has been pinned for them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "calls.hpp"

namespace weft::simulated {

/// Memory on a GPU, as a file that other processes can open.
struct Physical {
  Physical(std::size_t bytes, int on_device, unsigned types);
  /// Takes over a descriptor of another's file.
  explicit Physical(int opened);
  Physical(const Physical&) = delete;
  ~Physical();

  int descriptor;
  std::size_t size = 0;  ///< In whole pages. The file is `device` bytes longer, which tells an importer the GPU.
  int device = 0;
  unsigned handle_types = 0;
  std::uint64_t inode = 0;
};

enum class Origin { plain, virtual_memory, pool, pinned, managed };

struct Mapping {
  Origin origin;
  std::size_t size;
  CUcontext context = nullptr;
  std::shared_ptr<Physical> physical{};  ///< Null for host memory.
  CUmemoryPool pool = nullptr;
  unsigned access = 0;    ///< For virtual memory and opened handles: the GPUs that may touch it.
  unsigned openings = 0;  ///< How often another process's memory was opened.
  bool is_registered = false;
  bool syncs_memops = false;
  CUdeviceptr address = 0;
  std::uint64_t buffer_id = 0;
  std::byte* bytes = nullptr;  ///< Where the driver reaches it.
};

/// Hold `mutex` for every call: shared to look, and alone to change.
struct AddressSpace {
  /// Prefers the range of that size which was given back last.
  CUdeviceptr reserve(std::size_t size);
  void give_back(CUdeviceptr address);
  /// The reservation that holds `address`, in use or not, as its start and size. Zeros if there is none.
  [[nodiscard]] std::pair<CUdeviceptr, std::size_t> reservation_at(CUdeviceptr address) const;

  Mapping& map(CUdeviceptr address, Mapping mapping);
  void unmap(const Mapping& mapping);
  /// Null if nothing is mapped there.
  Mapping* find(CUdeviceptr address);
  /// Fails unless such a mapping holds `address`.
  Mapping& get(CUdeviceptr address, Origin origin);

  std::shared_mutex mutex;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUdeviceptr, std::size_t> reservations;
  std::multimap<std::size_t, CUdeviceptr> given_back;
  std::uint64_t last_buffer_id = 0;
};

/// A call that changes the address space.
template <class Body>
CUresult change(Body body) {
  return call([&] {
    const std::lock_guard lock{the<AddressSpace>().mutex};
    body(the<AddressSpace>());
  });
}

/// Who touches memory. A copy engine reaches both GPUs, and a synchronous copy also reaches pageable memory.
enum class Agent { kernel, copy_engine, caller };

/// Whether the kernels of that context may touch it.
bool is_reached(const Mapping& mapping, const CUctx_st& context);

/// These fail, and say why on standard error, where a GPU would fault.
void copy(const CUctx_st& context, Agent agent, CUdeviceptr to, CUdeviceptr from, std::size_t size);
void fill(const CUctx_st& context, CUdeviceptr to, unsigned char value, std::size_t size);
void* reach_bytes(const CUctx_st& context, const void* address, std::size_t size, std::size_t alignment);

/// Where the driver finds the `count` values that a kernel sees at `address`.
template <class T>
T* reach(const CUctx_st& context, T* address, std::size_t count = 1) {
  return static_cast<T*>(reach_bytes(context, address, count * sizeof(T), alignof(T)));
}

}  // namespace weft::simulated

struct CUmemPoolHandle_st {
  std::shared_ptr<weft::simulated::Physical> identity;  ///< An empty file, which is what gets exported.
  unsigned access;
  unsigned imports = 0;  ///< Each needs a destroy of its own.
};

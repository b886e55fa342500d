// What the driver gives to all in a process who open it: IPC handles, and stream-ordered pools with their allocations.
// Any thread may call, with a context current.
#pragma once

#include <map>
#include <mutex>

#include "device/cuda/pointers.hpp"

namespace weft::detail::cuda {

/// Closing such a thing for one may close it for the others too, so that is put off until all are to go.
template <class Handle>
class OpenCounts {
 public:
  void add(Handle handle) { ++counts_[handle].opened; }

  /// How many openings to close now: none, or all.
  [[nodiscard]] unsigned give_up(Handle handle) noexcept {
    const auto place = counts_.find(handle);
    if (++place->second.given_up != place->second.opened) return 0;
    return counts_.extract(place).mapped().opened;
  }

 private:
  struct Counts {
    unsigned opened = 0;
    unsigned given_up = 0;
  };
  std::map<Handle, Counts> counts_;
};

/// A small allocation that takes a freed one's place is mapped at the address that the old one still has here, and
/// closing goes by address.
class OpenHandles {
 public:
  CUdeviceptr open(const CUipcMemHandle& handle) {
    const std::scoped_lock lock{mutex_};
    CUdeviceptr address = 0;
    check(driver().cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), "open its IPC handle");
    openings_.add(address);
    return address;
  }

  void close(CUdeviceptr address) noexcept {
    const std::scoped_lock lock{mutex_};
    for (unsigned left = openings_.give_up(address); left != 0; --left) driver().cuIpcCloseMemHandle(address);
  }

 private:
  std::mutex mutex_;
  OpenCounts<CUdeviceptr> openings_;
};

/// The driver has one handle for all of a process's imports of a pool, and one mapping for all those of an allocation.
/// The first free ends that mapping for all, a pool cannot be destroyed while it has one, and these calls can crash
/// when two threads make them at once. So they take turns, and each thing is closed with its last user.
class SharedPools {
 public:
  CUresult export_allocation(const std::byte* base, int& descriptor, CUmemPoolPtrExportData& data) {
    const std::scoped_lock lock{mutex_};
    CUmemoryPool pool = PointerFacts::of(base).pool;
    if (pool == nullptr) return CUDA_ERROR_INVALID_VALUE;  // It has just been freed.
    const CUresult result =
        driver().cuMemPoolExportToShareableHandle(&descriptor, pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    return result == CUDA_SUCCESS ? driver().cuMemPoolExportPointer(&data, address_of(base)) : result;
  }

  CUmemoryPool open_pool(void* descriptor) {
    const std::scoped_lock lock{mutex_};
    CUmemoryPool pool = nullptr;
    check(driver().cuMemPoolImportFromShareableHandle(&pool, descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
          "import its pool");
    pools_.add(pool);
    return pool;
  }

  void allow(CUmemoryPool pool, const CUmemAccessDesc& rights) {
    const std::scoped_lock lock{mutex_};
    check(driver().cuMemPoolSetAccess(pool, &rights, 1), "reach its pool from this GPU");
  }

  CUdeviceptr open_allocation(CUmemoryPool pool, CUmemPoolPtrExportData data) {
    const std::scoped_lock lock{mutex_};
    CUdeviceptr address = 0;
    check(driver().cuMemPoolImportPointer(&address, pool, &data), "import it from its pool");
    allocations_.add(address);
    return address;
  }

  /// `address` is 0 if only the pool was opened.
  void close(CUmemoryPool pool, CUdeviceptr address) noexcept {
    const std::scoped_lock lock{mutex_};
    for (unsigned left = address != 0 ? allocations_.give_up(address) : 0; left != 0; --left) {
      driver().cuMemFree(address);
      // Only a driver that counts the imports has anything left to free.
      if (left > 1 && PointerFacts::of(pointer_to(address)).pool != pool) break;
    }
    for (unsigned left = pools_.give_up(pool); left != 0; --left) driver().cuMemPoolDestroy(pool);
  }

 private:
  std::mutex mutex_;
  OpenCounts<CUmemoryPool> pools_;
  OpenCounts<CUdeviceptr> allocations_;
};

}  // namespace weft::detail::cuda

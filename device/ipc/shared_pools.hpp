// Sharing the memory of stream-ordered pools between processes. Any thread may call, with a context current.
//
// The driver has one handle for all of a process's imports of a pool, and one mapping for all those of an allocation.
// The first free ends that mapping for all, a pool cannot be destroyed while it has one, and these calls can crash
// when two threads make them at once. So they take turns, and each thing is closed with its last user.
#pragma once

#include <mutex>

#include "device/cuda/driver.hpp"
#include "device/ipc/open_counts.hpp"

namespace weft::detail::cuda {

class SharedPools {
 public:
  static SharedPools& get();

  CUresult export_allocation(const std::byte* base, int& descriptor, CUmemPoolPtrExportData& data);

  /// These throw.
  CUmemoryPool open_pool(void* descriptor);
  void allow(CUmemoryPool pool, const CUmemAccessDesc& rights);
  CUdeviceptr open_allocation(CUmemoryPool pool, CUmemPoolPtrExportData data);
  /// `address` is 0 if only the pool was opened.
  void close(CUmemoryPool pool, CUdeviceptr address) noexcept;

 private:
  std::mutex mutex_;
  OpenCounts<CUmemoryPool> pools_;
  OpenCounts<CUdeviceptr> allocations_;
};

}  // namespace weft::detail::cuda

// The driver's calls for shared pools, one at a time.
#include "device/ipc/shared_pools.hpp"

#include "device/cuda/pointers.hpp"

namespace weft::detail::cuda {

SharedPools& SharedPools::get() {
  static auto* const pools = new SharedPools;  // Workers may outlive `main`.
  return *pools;
}

CUresult SharedPools::export_allocation(const std::byte* base, int& descriptor, CUmemPoolPtrExportData& data) {
  const std::scoped_lock lock{mutex_};
  CUmemoryPool pool = PointerFacts::of(base).pool;
  if (pool == nullptr) return CUDA_ERROR_INVALID_VALUE;  // It has just been freed.
  const CUresult result =
      driver().cuMemPoolExportToShareableHandle(&descriptor, pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  return result == CUDA_SUCCESS ? driver().cuMemPoolExportPointer(&data, address_of(base)) : result;
}

CUmemoryPool SharedPools::open_pool(void* descriptor) {
  const std::scoped_lock lock{mutex_};
  CUmemoryPool pool = nullptr;
  check(driver().cuMemPoolImportFromShareableHandle(&pool, descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
        "import its pool");
  pools_.add(pool);
  return pool;
}

void SharedPools::allow(CUmemoryPool pool, const CUmemAccessDesc& rights) {
  const std::scoped_lock lock{mutex_};
  check(driver().cuMemPoolSetAccess(pool, &rights, 1), "reach its pool from this GPU");
}

CUdeviceptr SharedPools::open_allocation(CUmemoryPool pool, CUmemPoolPtrExportData data) {
  const std::scoped_lock lock{mutex_};
  CUdeviceptr address = 0;
  check(driver().cuMemPoolImportPointer(&address, pool, &data), "import it from its pool");
  allocations_.add(address);
  return address;
}

void SharedPools::close(CUmemoryPool pool, CUdeviceptr address) noexcept {
  const std::scoped_lock lock{mutex_};
  for (unsigned left = address != 0 ? allocations_.give_up(address) : 0; left != 0; --left) {
    driver().cuMemFree(address);
    // Only a driver that counts the imports has anything left to free.
    if (left > 1 && PointerFacts::of(pointer_to(address)).pool != pool) break;
  }
  for (unsigned left = pools_.give_up(pool); left != 0; --left) driver().cuMemPoolDestroy(pool);
}

}  // namespace weft::detail::cuda

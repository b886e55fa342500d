// Getting, filling and freeing memory with the driver API.
#include "gpu/support/allocation.hpp"

#include "gpu/support/cuda.hpp"
#include "support/wait.hpp"

#include <cstring>
#include <map>
#include <utility>

namespace weft::test {
namespace {

constexpr std::size_t sub_range_margin = 4099;

CUmemAllocationProp virtual_properties(Kind kind, int gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
  if (is_exportable(kind)) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (kind == Kind::virtual_fabric) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
  return properties;
}

CUmemoryPool pool_for(Kind kind, int gpu) {
  static std::map<std::pair<Kind, int>, CUmemoryPool> pools;
  CUmemoryPool& pool = pools[{kind, gpu}];
  if (pool != nullptr) return pool;
  if (is_exportable(kind)) {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
    WEFT_CUDA_CALL(cuMemPoolCreate, &pool, &properties);
  } else {
    WEFT_CUDA_CALL(cuDeviceGetDefaultMemPool, &pool, gpu);
  }
  return pool;
}

void finish_legacy_stream() { WEFT_CUDA_CALL(cuStreamSynchronize, CU_STREAM_LEGACY); }

}  // namespace

void copy_now(int gpu, void* to, const void* from, std::size_t size) {
  const OnGpu scope{gpu};
  WEFT_CUDA_CALL(cuMemcpy, address_of(to), address_of(from), size);
  finish_legacy_stream();  // A copy from pageable memory may return before its bytes are there.
}

std::ostream& operator<<(std::ostream& stream, Kind kind) {
  constexpr std::array names{"heap",
                             "allocated",
                             "pinned",
                             "managed",
                             "GPU",
                             "part of a GPU allocation",
                             "exportable virtual",
                             "private virtual",
                             "fabric",
                             "exportable pool",
                             "default pool"};
  return stream << names.at(static_cast<std::size_t>(kind));
}

Allocation::Allocation(const Context& context, Kind kind, std::size_t size, int gpu)
    : context_(context), kind_(kind), gpu_(gpu), size_(size) {
  if (kind == Kind::heap) heap_.resize(size);
  if (kind == Kind::allocated) region_ = context.allocate(size);
  if (kind == Kind::heap || kind == Kind::allocated) {
    data_ = kind == Kind::heap ? heap_.data() : region_.data();
    return;
  }

  const OnGpu scope{gpu};
  const std::size_t margin = kind == Kind::gpu_sub_range ? sub_range_margin : 0;
  if (kind == Kind::pinned) {
    void* pointer = nullptr;
    WEFT_CUDA_CALL(cuMemHostAlloc, &pointer, size, 0);
    base_ = address_of(pointer);
  } else if (kind == Kind::managed) {
    WEFT_CUDA_CALL(cuMemAllocManaged, &base_, size, CU_MEM_ATTACH_GLOBAL);
  } else if (kind >= Kind::virtual_shared && kind <= Kind::virtual_fabric) {
    const CUmemAllocationProp properties = virtual_properties(kind, gpu);
    WEFT_CUDA_CALL(cuMemGetAllocationGranularity, &granule_, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    reserved_ = 2 * ((size + granule_ - 1) / granule_ * granule_);
    WEFT_CUDA_CALL(cuMemAddressReserve, &base_, reserved_, 0, 0, 0);
    map_granules(size);
  } else if (kind == Kind::pool_shared || kind == Kind::pool_private) {
    WEFT_CUDA_CALL(cuMemAllocFromPoolAsync, &base_, size, pool_for(kind, gpu), CU_STREAM_LEGACY);
    finish_legacy_stream();
  } else {
    WEFT_CUDA_CALL(cuMemAlloc, &base_, size + 2 * margin);
  }
  data_ = reinterpret_cast<std::byte*>(base_ + margin);
}

Allocation::~Allocation() {
  EXPECT_TRUE(succeeds(attempt([this] { discard(); })));
}

void Allocation::map_granules(std::size_t end) {
  const CUmemAllocationProp properties = virtual_properties(kind_, gpu_);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  for (; mapped_ < end; mapped_ += granule_) {
    CUmemGenericAllocationHandle physical = 0;
    WEFT_CUDA_CALL(cuMemCreate, &physical, granule_, &properties, 0);
    WEFT_CUDA_CALL(cuMemMap, base_ + mapped_, granule_, 0, physical, 0);
    WEFT_CUDA_CALL(cuMemRelease, physical);
    WEFT_CUDA_CALL(cuMemSetAccess, base_ + mapped_, granule_, &access, 1);
  }
}

Region& Allocation::region() {
  if (region_.size() == 0) region_ = context_.register_memory(span());
  return region_;
}

Bytes Allocation::contents() const {
  Bytes bytes(size_);
  if (is_on_gpu(kind_)) {
    copy_now(gpu_, bytes.data(), data_, size_);
  } else {
    std::memcpy(bytes.data(), data_, size_);
  }
  return bytes;
}

void Allocation::assign(std::span<const std::byte> bytes) const {
  if (is_on_gpu(kind_)) return copy_now(gpu_, data_, bytes.data(), bytes.size());
  std::memcpy(data_, bytes.data(), bytes.size());
}

void Allocation::grow() {
  const OnGpu scope{gpu_};
  region_ = {};
  size_ *= 2;
  map_granules(size_);
}

void Allocation::unmap_granule(std::size_t index) {
  const OnGpu scope{gpu_};
  hole_ = index * granule_;
  WEFT_CUDA_CALL(cuMemUnmap, base_ + hole_, granule_);
}

void Allocation::replace_granule(std::size_t index) {
  unmap_granule(index);
  const OnGpu scope{gpu_};
  const std::size_t end = std::exchange(mapped_, std::exchange(hole_, SIZE_MAX));
  map_granules(mapped_ + granule_);
  mapped_ = end;
}

void Allocation::discard() {
  region_ = {};
  heap_ = Bytes{};
  free();
}

void Allocation::free() {
  const CUdeviceptr base = std::exchange(base_, 0);
  if (base == 0) return;
  const OnGpu scope{gpu_};
  if (kind_ == Kind::pinned) {
    WEFT_CUDA_CALL(cuMemFreeHost, data_);
  } else if (reserved_ > 0) {
    for (std::size_t at = 0; at < mapped_; at += granule_) {
      if (at != hole_) WEFT_CUDA_CALL(cuMemUnmap, base + at, granule_);
    }
    WEFT_CUDA_CALL(cuMemAddressFree, base, reserved_);
  } else if (kind_ == Kind::pool_shared || kind_ == Kind::pool_private) {
    WEFT_CUDA_CALL(cuMemFreeAsync, base, CU_STREAM_LEGACY);
    finish_legacy_stream();
  } else {
    WEFT_CUDA_CALL(cuMemFree, base);
  }
}

}  // namespace weft::test

// Mapping the three kinds of GPU memory.
#include "device/ipc/import.hpp"

#include "device/cuda/janitor.hpp"
#include "device/cuda/pointers.hpp"
#include "device/ipc/openings.hpp"
#include "device/ipc/shared_pools.hpp"

namespace weft::detail::cuda {
namespace {

template <class Handle>
Handle handle_in(const Letter& letter) noexcept {
  Handle handle{};
  std::memcpy(&handle, letter.handle.data(), sizeof handle);
  return handle;
}

/// A small allocation that takes a freed one's place is mapped at the address that the old one still has here, and
/// closing goes by address.
class OpenHandles {
 public:
  static OpenHandles& get() {
    static auto* const handles = new OpenHandles;  // Workers may outlive `main`.
    return *handles;
  }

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
  Openings<CUdeviceptr> openings_;
};

}  // namespace

bool has_atomics_to(const Device& device, const CUuuid& gpu) {
  if (is_same(device.uuid(), gpu)) return true;
  CUdevice other = 0;
  for (int ordinal = 0; driver().cuDeviceGet(&other, ordinal) == CUDA_SUCCESS; ++ordinal) {
    if (CUuuid uuid{}; driver().cuDeviceGetUuid(&uuid, other) != CUDA_SUCCESS || !is_same(uuid, gpu)) continue;
    int is_native = 0;
    driver().cuDeviceGetP2PAttribute(&is_native, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, device.handle(),
                                     other);
    return is_native != 0;
  }
  return false;  // It is hidden from this process.
}

Import::Import(Device& device, const Letter& first)
    : is_on_same_gpu(is_same(device.uuid(), first.gpu)),
      takes_atomics(has_atomics_to(device, first.gpu)),
      device_(device),
      held_{device.context(), first.sharing, first.size} {}

Import::~Import() {
  if (held_.address != 0 || held_.pool != nullptr) Janitor::add([held = held_] { held.release(); });
}

void Import::Held::release() const noexcept {
  const InContext in{context};
  if (sharing == Sharing::ipc) OpenHandles::get().close(address);
  if (sharing == Sharing::pool) SharedPools::get().close(pool, address);
  if (sharing == Sharing::virtual_memory && mapped != 0) driver().cuMemUnmap(address, mapped);
  if (sharing == Sharing::virtual_memory) driver().cuMemAddressFree(address, size);
}

void Import::add(const Letter& piece, const Fd& descriptor) {
  const bool is_in_pieces = held_.sharing == Sharing::virtual_memory;
  if (piece.sharing != held_.sharing || piece.sharing > Sharing::pool || piece.piece_offset != held_.mapped ||
      piece.piece_size == 0 || !fits(piece.piece_offset, piece.piece_size, held_.size) ||
      (!is_in_pieces && piece.piece_size != held_.size)) {
    Error{Errc::protocol_error, "the peer described it wrongly"}.raise();
  }
  if (piece.sharing != Sharing::ipc && !descriptor)
    Error{Errc::out_of_resources, "its descriptor did not arrive: a side is at its limit on open files"}.raise();
  void* const number = reinterpret_cast<void*>(std::intptr_t{descriptor.get()});
  const InContext in{held_.context};
  if (is_in_pieces) return open_virtual(piece, number);
  // What the peer had at that address before is closed first, where that is allowed: the driver may refuse otherwise.
  Janitor::await();
  if (piece.sharing == Sharing::ipc) held_.address = OpenHandles::get().open(handle_in<CUipcMemHandle>(piece));
  if (piece.sharing == Sharing::pool) open_pool(piece, number);
  // The size is only the peer's word, and a kernel that ran past the mapping would end CUDA for this whole process.
  // The driver maps whole huge pages, and may still describe a smaller allocation that lay in the same one.
  const PointerFacts facts = PointerFacts::of(pointer_to(held_.address));
  if (facts.size != 0 && !fits(held_.address, held_.size, round_up(facts.base + facts.size, huge_page)))
    Error{Errc::protocol_error, "the peer says that it is larger than it is"}.raise();
  held_.mapped = held_.size;
}

void Import::open_pool(const Letter& piece, void* descriptor) {
  SharedPools& pools = SharedPools::get();
  held_.pool = pools.open_pool(descriptor);
  if (!is_on_same_gpu) pools.allow(held_.pool, access());
  held_.address = pools.open_allocation(held_.pool, handle_in<CUmemPoolPtrExportData>(piece));
}

void Import::open_virtual(const Letter& piece, void* descriptor) {
  if (held_.address == 0) check(driver().cuMemAddressReserve(&held_.address, held_.size, 0, 0, 0), "reserve addresses");
  CUmemGenericAllocationHandle physical = 0;
  check(driver().cuMemImportFromShareableHandle(&physical, descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        "import it");
  const CUresult result = driver().cuMemMap(held_.address + held_.mapped, piece.piece_size, 0, physical, 0);
  driver().cuMemRelease(physical);  // The mapping keeps it.
  check(result, "map it");
  held_.mapped += piece.piece_size;
  const CUmemAccessDesc rights = access();
  if (is_whole()) check(driver().cuMemSetAccess(held_.address, held_.size, &rights, 1), "reach it from this GPU");
}

CUmemAccessDesc Import::access() const noexcept {
  CUmemAccessDesc rights{};
  rights.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  rights.location.id = device_.ordinal();
  rights.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return rights;
}

}  // namespace weft::detail::cuda

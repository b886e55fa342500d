// Mapping and unmapping each kind of memory.
#include "device/ipc/import.hpp"

#include "device/cuda/driver_thread.hpp"
#include "device/cuda/pointers.hpp"
#include "device/ipc/shared_handles.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::cuda {
namespace {

/// What one of the peer's allocations may take of this process's addresses, and of the driver's mappings.
constexpr std::uint64_t largest_import = std::uint64_t{4} << 40U, most_pieces = std::uint64_t{1} << 18U;

template <class Handle>
Handle handle_in(const IpcMessage& message) noexcept {
  Handle handle{};
  std::memcpy(&handle, message.handle.data(), sizeof handle);
  return handle;
}

}  // namespace

Reachability Reachability::of(Device& device, const CUuuid& gpu, CUdeviceptr address) {
  if (is_same(device.uuid(), gpu)) return {};
  Reachability found{.is_on_same_gpu = false, .takes_atomics = device.has_atomics_to(gpu)};
  // Memory that no context owns is opened to a whole GPU, and so to the auxiliary context that a detour would take.
  CUcontext owner = PointerFacts::of(pointer_to(address)).context;
  if ((owner == nullptr && !Device::is_short_of_work_queues()) || device.auxiliary_context() == nullptr) return found;
  const InContext in{device.auxiliary_context()};
  if (owner != nullptr) driver().cuCtxEnablePeerAccess(owner, 0);
  found.needs_primary_context = !is_reached_from_current_context(pointer_to(address));
  return found;
}

/// What outlives the import, until it has been unmapped.
struct Import::Held {
  void release() noexcept {
    for (const Ticket ticket : tickets) {
      while (!device.board().is_done(ticket)) std::this_thread::sleep_for(std::chrono::microseconds{50});
    }
    // These two kinds wait for running kernels.
    const bool waits = sharing == Sharing::ipc || sharing == Sharing::memory_file;
    const InContext in{waits ? device.context_for_waiting() : device.context()};
    if (sharing == Sharing::ipc) return process_wide<OpenHandles>().close(address);
    if (sharing == Sharing::pool) return process_wide<SharedPools>().close(pool, address);
    if (sharing == Sharing::memory_file) {
      driver().cuMemHostUnregister(file.data());
      return;
    }
    if (mapped != 0) driver().cuMemUnmap(address, mapped);
    driver().cuMemAddressFree(address, size);
  }

  Device& device;
  Sharing sharing;
  std::uint64_t size;
  std::uint64_t mapped = 0;
  CUdeviceptr address = 0;
  CUmemoryPool pool = nullptr;
  std::shared_ptr<void> token{};
  Mapping file{};
  std::vector<Ticket> tickets{};  // The latest on each stream.
};

Import::Import(Device& device, const IpcMessage& first)
    : allocation(first.allocation),
      sharing(first.sharing),
      device_(device),
      held_(std::make_shared<Held>(Held{device, first.sharing, first.size})) {}

Import::~Import() {
  if (held_->address != 0 || held_->pool != nullptr)
    DriverThread::unmapping().add([held = std::move(held_)] { held->release(); });
}

std::byte* Import::data() const noexcept { return pointer_to(held_->address); }
std::uint64_t Import::size() const noexcept { return held_->size; }

void Import::keep_until(Ticket ticket) {
  for (Ticket& known : held_->tickets) {
    if (known % CompletionBoard::capacity != ticket % CompletionBoard::capacity) continue;
    known = std::max(known, ticket);
    return;
  }
  held_->tickets.push_back(ticket);
}

void Import::keep_until_unmapped(std::shared_ptr<void> token) noexcept { held_->token = std::move(token); }

void Import::add(const IpcMessage& piece, const Fd& descriptor) noexcept {
  if (state() != State::mapping) return;
  failure_ = attempt([&] {
               map(piece, descriptor);
               if (held_->mapped == held_->size && sharing != Sharing::memory_file)
                 reachability_ = Reachability::of(device_, piece.gpu, held_->address);
             }).failure();
  // Release: pairs with `state`.
  if (failure_ || held_->mapped == held_->size)
    state_.store(failure_ ? State::failed : State::whole, std::memory_order_release);
}

void Import::map(const IpcMessage& piece, const Fd& descriptor) {
  const bool is_in_pieces = sharing == Sharing::virtual_memory || sharing == Sharing::fabric;
  if (piece.sharing != sharing || !(is_mappable(sharing) || sharing == Sharing::memory_file) ||
      piece.piece_offset != held_->mapped || piece.piece_size == 0 ||
      !fits(piece.piece_offset, piece.piece_size, held_->size) || (!is_in_pieces && piece.piece_size != held_->size)) {
    Error{Errc::protocol_error, "the peer described it wrongly"}.raise();
  }
  if (held_->size > largest_import || pieces_ == most_pieces) {
    make_error(Errc::limit_exceeded, "it has more than ", size_text(largest_import), ", or more than ", most_pieces,
               " physical allocations")
        .raise();
  }
  if (sharing != Sharing::ipc && sharing != Sharing::fabric && !descriptor)
    Error{Errc::out_of_resources, "its descriptor did not arrive: a side is at its limit on open files"}.raise();
  ++pieces_;
  if (sharing == Sharing::memory_file) return open_file(descriptor);
  void* const number = reinterpret_cast<void*>(std::intptr_t{descriptor.get()});
  const InContext in{device_.context()};
  if (is_in_pieces) return open_virtual(piece, number);
  // What the peer had at that address before is closed first, where that is allowed: the driver may refuse otherwise.
  DriverThread::unmapping().await_idle();
  if (sharing == Sharing::ipc) {
    device_.auxiliary_context();  // Closing needs it, and by then the GPU may be too full to make it.
    held_->address = process_wide<OpenHandles>().open(handle_in<CUipcMemHandle>(piece));
  } else {
    auto& pools = process_wide<SharedPools>();
    held_->pool = pools.open_pool(number);
    if (!is_same(device_.uuid(), piece.gpu)) pools.allow(held_->pool, device_.access());
    held_->address = pools.open_allocation(held_->pool, handle_in<CUmemPoolPtrExportData>(piece));
  }
  // The size is only the peer's word, and a kernel that ran past the mapping would end CUDA for this whole process.
  // The driver maps whole huge pages, and may still describe a smaller allocation that lay in the same one.
  const PointerFacts facts = PointerFacts::of(data());
  if (facts.size != 0 && !fits(held_->address, held_->size, round_up(facts.base + facts.size, huge_page)))
    Error{Errc::protocol_error, "the peer says that it is larger than it is"}.raise();
  held_->mapped = held_->size;
}

void Import::open_virtual(const IpcMessage& piece, void* descriptor) {
  const Driver& cuda = driver();
  if (held_->address == 0) check(cuda.cuMemAddressReserve(&held_->address, held_->size, 0, 0, 0), "reserve addresses");
  CUmemGenericAllocationHandle physical = 0;
  auto handle = handle_in<CUmemFabricHandle>(piece);
  check(sharing == Sharing::fabric
            ? cuda.cuMemImportFromShareableHandle(&physical, &handle, CU_MEM_HANDLE_TYPE_FABRIC)
            : cuda.cuMemImportFromShareableHandle(&physical, descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        "import it");
  const CUdeviceptr place = held_->address + held_->mapped;
  const CUresult result = cuda.cuMemMap(place, piece.piece_size, 0, physical, 0);
  cuda.cuMemRelease(physical);  // The mapping keeps it.
  check(result, "map it");
  held_->mapped += piece.piece_size;
  // One call for the whole range would keep the driver's locks for too long.
  const CUmemAccessDesc rights = device_.access();
  check(cuda.cuMemSetAccess(place, piece.piece_size, &rights, 1), "reach it from this GPU");
}

void Import::open_file(const Fd& descriptor) {
  Mapping file = Mapping::of_file(descriptor.get(), Mapping::Rights::read_write);
  if (file.size() < held_->size) Error{Errc::protocol_error, "the peer says that it is larger than it is"}.raise();
  // Pinning takes 50 ms for each GiB, with the current context locked.
  const InContext in{device_.context_for_waiting()};
  check(
      driver().cuMemHostRegister(file.data(), held_->size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
      "pin it");
  held_->file = std::move(file);
  held_->address = address_of(held_->file.data());
  const InContext in_primary{device_.context()};
  check(driver().cuMemHostGetDevicePointer(&held_->address, held_->file.data(), 0), "map it for the GPU");
  held_->mapped = held_->size;
}

}  // namespace weft::detail::cuda

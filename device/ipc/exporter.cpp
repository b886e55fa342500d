// Exporting the three kinds of GPU memory.
#include "device/ipc/exporter.hpp"

#include <fcntl.h>

#include <cerrno>

#include "device/cuda/device.hpp"
#include "device/cuda/pointers.hpp"
#include "device/ipc/shared_pools.hpp"
#include "transports/shm/unix_socket.hpp"

namespace weft::detail::cuda {
namespace {

/// Nothing tells of a free, and the memory stays in use for as long as the peer has it mapped.
constexpr std::chrono::milliseconds sweep_every{250};

template <class Handle>
void store(Letter& letter, const Handle& handle) noexcept {
  static_assert(sizeof handle == sizeof letter.handle);
  std::memcpy(letter.handle.data(), &handle, sizeof handle);
}

CUresult export_piece(const GpuAllocation& allocation, Letter& letter, Fd& descriptor) {
  const Driver& cuda = driver();
  if (!is_intact(allocation)) return CUDA_ERROR_INVALID_VALUE;
  const Result<Device*> device = attempt([&] { return &Device::get(allocation.device); });
  if (!device) return CUDA_ERROR_INVALID_DEVICE;
  const InContext in{(*device)->context()};
  letter.gpu = (*device)->uuid();
  letter.piece_size = allocation.size;
  std::byte* const place = allocation.base + letter.piece_offset;
  int number = -1;
  CUresult result = CUDA_ERROR_NOT_SUPPORTED;
  if (allocation.sharing == Sharing::ipc) {
    CUipcMemHandle handle{};
    result = cuda.cuIpcGetMemHandle(&handle, address_of(place));
    store(letter, handle);
  } else if (allocation.sharing == Sharing::pool) {
    CUmemPoolPtrExportData data{};
    result = SharedPools::get().export_allocation(place, number, data);
    store(letter, data);
  } else if (CUmemGenericAllocationHandle physical = 0; allocation.sharing == Sharing::virtual_memory) {
    letter.piece_size = PointerFacts::of(place).mapping_size;
    if (result = cuda.cuMemRetainAllocationHandle(&physical, place); result != CUDA_SUCCESS) return result;
    result = cuda.cuMemExportToShareableHandle(&number, physical, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    cuda.cuMemRelease(physical);
  }
  descriptor = Fd{number};
  if (descriptor) ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return result == CUDA_SUCCESS && letter.piece_size == 0 ? CUDA_ERROR_INVALID_VALUE : result;
}

}  // namespace

Exporter::Exporter(const Environment& environment, int socket, Watch& watch)
    : loop_(environment.loop), keys_(environment.domain.keys), socket_(socket), watch_(watch) {
  const int board = shared_board().file;
  if (!shm::send_message(socket_, bytes_of(Letter{}), {&board, 1})) shm::send_message(socket_, bytes_of(Letter{}));
}

void Exporter::on_request(const Letter& request) {
  sweep();  // The peer has to let go of what lay at this address before.
  Waiting answer{request, {}};
  answer.letter.kind = Letter::Kind::refusal;
  answer.letter.refusal = Refusal::gone;
  if (const KeyTable::Pin pin{keys_, request.key, Access::none, KeyTable::Reach::gpu_too};
      pin && pin->gpu != nullptr && pin->gpu->id == request.allocation) {
    answer.allocation = *pin->gpu;
    answer.letter.refusal = is_whole(answer.allocation) ? Refusal::none : Refusal::freed;
  }
  if (answer.letter.refusal == Refusal::none) {
    answer.letter.kind = Letter::Kind::piece;
    answer.letter.sharing = answer.allocation.sharing;
    answer.letter.size = answer.allocation.size;
    answer.letter.piece_offset = 0;
    exported_[request.allocation] = answer.allocation;
    if (!sweep_.is_set()) loop_.set(sweep_, sweep_every);
  }
  backlog_.push_back(answer);
  flush();
}

void Exporter::send(const Letter& letter) {
  backlog_.push_back({letter, {}});
  flush();
}

void Exporter::flush() {
  while (!backlog_.empty()) {
    auto& [letter, allocation] = backlog_.front();
    Fd descriptor;
    if (letter.kind == Letter::Kind::piece) letter.result = export_piece(allocation, letter, descriptor);
    if (letter.result != CUDA_SUCCESS) letter.kind = Letter::Kind::unmappable;
    const int number = descriptor.get();
    if (!shm::send_message(socket_, bytes_of(letter), {&number, descriptor ? 1U : 0U})) {
      if (errno == EAGAIN) return watch_.await_writable();
      if (letter.kind == Letter::Kind::piece) {  // Too many descriptors are on their way.
        letter.kind = Letter::Kind::unmappable;
        letter.result = CUDA_ERROR_OPERATING_SYSTEM;
        continue;
      }
    }
    letter.piece_offset += letter.piece_size;
    if (letter.kind != Letter::Kind::piece || letter.piece_offset >= letter.size) backlog_.pop_front();
  }
}

void Exporter::sweep() {
  std::erase_if(exported_, [&](const auto& entry) {
    if (is_whole(entry.second)) return false;
    backlog_.push_back({{.kind = Letter::Kind::forget, .allocation = entry.first}, {}});
    return true;
  });
  flush();
  if (!exported_.empty()) loop_.set(sweep_, sweep_every);
}

void Exporter::close() noexcept {
  sweep_.cancel();
  backlog_.clear();
}

}  // namespace weft::detail::cuda

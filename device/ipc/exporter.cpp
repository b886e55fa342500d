// Exporting each kind of memory, a few pieces at a time.
#include "device/ipc/exporter.hpp"

#include <fcntl.h>

#include <cerrno>

#include "device/cuda/device.hpp"
#include "device/cuda/driver_thread.hpp"
#include "device/cuda/pointers.hpp"
#include "device/ipc/shared_handles.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::detail::cuda {
namespace {

/// A large range has thousands of pieces, and each takes a descriptor until it has been sent.
constexpr std::size_t batch_size = 32;

template <class Handle>
void store(IpcMessage& message, const Handle& handle) noexcept {
  static_assert(sizeof handle == sizeof message.handle);
  std::memcpy(message.handle.data(), &handle, sizeof handle);
}

CUresult export_piece(const GpuAllocation& allocation, IpcMessage& message, Fd& descriptor) {
  const Driver& cuda = driver();
  const Result<Device*> device = attempt([&] { return &Device::get(allocation.device); });
  if (!device) return CUDA_ERROR_INVALID_DEVICE;
  const InContext in{(*device)->context()};
  message.gpu = (*device)->uuid();
  message.piece_size = allocation.size;
  std::byte* const place = allocation.base + message.piece_offset;
  int number = -1;
  CUresult result = CUDA_ERROR_NOT_SUPPORTED;
  if (allocation.sharing == Sharing::ipc) {
    CUipcMemHandle handle{};
    result = cuda.cuIpcGetMemHandle(&handle, address_of(place));
    store(message, handle);
  } else if (allocation.sharing == Sharing::pool) {
    CUmemPoolPtrExportData data{};
    result = process_wide<SharedPools>().export_allocation(place, number, data);
    store(message, data);
  } else if (CUmemGenericAllocationHandle physical = 0; is_mappable(allocation.sharing)) {
    message.piece_size = PointerFacts::of(place).mapping_size;
    if (result = cuda.cuMemRetainAllocationHandle(&physical, place); result != CUDA_SUCCESS) return result;
    if (CUmemFabricHandle handle{}; allocation.sharing == Sharing::fabric) {
      result = cuda.cuMemExportToShareableHandle(&handle, physical, CU_MEM_HANDLE_TYPE_FABRIC, 0);
      store(message, handle);
    } else {
      result = cuda.cuMemExportToShareableHandle(&number, physical, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    }
    cuda.cuMemRelease(physical);
  }
  descriptor = Fd{number};
  if (descriptor) ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return result == CUDA_SUCCESS && message.piece_size == 0 ? CUDA_ERROR_INVALID_VALUE : result;
}

}  // namespace

/// Passes from the worker to the exporting thread and back.
class Exporter::Batch {
 public:
  void run(KeyTable& keys, ExportTable& table) noexcept {
    while (!requests.empty() && answers.size() < batch_size) {
      auto& [message, allocation] = requests.front();
      Fd descriptor;
      export_next(keys, table, allocation, message, descriptor);
      answers.push_back({message, std::move(descriptor), {}});
      message.piece_offset += message.piece_size;
      if (message.kind != IpcMessage::Kind::piece || message.piece_offset >= message.size) requests.pop_front();
    }
    is_done.store(true, std::memory_order_release);  // Release: hands the two lists back.
  }

  std::deque<Request> requests;   // What is left of them comes back.
  std::vector<Outgoing> answers;  // It has room for a whole batch.
  std::atomic<bool> is_done{false};

 private:
  static void export_next(KeyTable& keys, ExportTable& table, const GpuAllocation& allocation, IpcMessage& message,
                          Fd& descriptor) {
    // The pin holds a release back, since the driver crashes if memory is unmapped while it is being exported.
    const KeyTable::Pin pin{keys, message.key, Access::none, KeyTable::Reach::gpu_too};
    if (!pin) {
      message.kind = IpcMessage::Kind::refusal;
      message.refusal = Refusal::gone;
      return;
    }
    const Result<bool> is_there = attempt([&] {
      if (message.piece_offset == 0 && !table.add(allocation)) return false;
      message.result = export_piece(allocation, message, descriptor);
      return message.result == CUDA_SUCCESS || is_whole(allocation);
    });
    if (!is_there) message.result = CUDA_ERROR_OUT_OF_MEMORY;
    if (message.result != CUDA_SUCCESS) message.kind = IpcMessage::Kind::unmappable;
    if (is_there && !*is_there) {
      message.kind = IpcMessage::Kind::refusal;
      message.refusal = Refusal::freed;
    }
  }
};

Exporter::Exporter(Domain& domain, const local::PeerLink& link, Watch& watch,
                   std::function<std::shared_ptr<ExportTable>()> open_table)
    : domain_(domain), link_(link), watch_(watch), open_table_(std::move(open_table)) {
  const int board = shared_board().file;
  if (!local::send_message(link_.socket(), bytes_of(IpcMessage{}), {&board, 1}))
    local::send_message(link_.socket(), bytes_of(IpcMessage{}));
}

/// CUDA shares only whole allocations, to read and write, and cannot take one back. So a peer that is not trusted gets
/// one only for a key that opens just as much.
bool Exporter::may_give(const Exposure& memory, bool wants_file) const noexcept {
  if (!link_.may_give_file(memory)) return false;
  if (wants_file || memory.gpu == nullptr || link_.trusts_peer()) return true;
  // A pool is shared as a whole, and an allocation shares a huge page that it does not fill with its neighbours.
  return memory.size == memory.gpu->size && memory.size % huge_page == 0 && memory.gpu->sharing != Sharing::pool;
}

void Exporter::on_request(IpcMessage message) {
  const bool wants_file = message.sharing == Sharing::memory_file;
  message.refusal = Refusal::none;
  std::optional<GpuAllocation> allocation;
  Ref<RegionState> region;
  if (const KeyTable::Pin pin{domain_.keys, message.key, Access::none, KeyTable::Reach::gpu_too}; pin) {
    if (!may_give(*pin, wants_file)) {
      message.kind = IpcMessage::Kind::unmappable;
      message.refusal = Refusal::denied;
      return send(message);
    }
    if (!wants_file && pin->gpu != nullptr && pin->gpu->id == message.allocation) allocation = *pin->gpu;
    if (wants_file && pin->shared != nullptr && pin->shared->file_id() == message.allocation)
      region = Ref{const_cast<RegionState*>(pin->shared)};
  }
  message.kind = IpcMessage::Kind::piece;
  message.result = CUDA_SUCCESS;
  message.piece_offset = 0;
  if (region) {
    message.size = message.piece_size = region->size();
  } else if (!allocation) {
    message.kind = IpcMessage::Kind::refusal;
    message.refusal = Refusal::gone;
  } else if (attempt([&] { table_ = open_table_(); })) {
    message.sharing = allocation->sharing;
    message.size = allocation->size;
    requests_.push_back({message, *allocation});
    return flush();
  } else {
    message.kind = IpcMessage::Kind::unmappable;
    message.result = CUDA_ERROR_OPERATING_SYSTEM;
  }
  outgoing_.push_back({message, {}, std::move(region)});
  flush();
}

void Exporter::send(const IpcMessage& message, Fd descriptor) {
  outgoing_.push_back({message, std::move(descriptor), {}});
  flush();
}

void Exporter::flush() {
  // Acquire: pairs with the end of `Batch::run`.
  if (batch_ && batch_->is_done.load(std::memory_order_acquire)) {
    std::ranges::move(batch_->answers, std::back_inserter(outgoing_));
    requests_.insert(requests_.begin(), batch_->requests.begin(), batch_->requests.end());
    batch_ = nullptr;
  }
  if (send_outgoing() && !batch_ && !requests_.empty()) start_batch();
}

bool Exporter::send_outgoing() {
  while (!outgoing_.empty()) {
    auto& [message, descriptor, region] = outgoing_.front();
    const int number = region ? region->file() : descriptor.get();
    if (!local::send_message(link_.socket(), bytes_of(message), {&number, number >= 0 ? 1U : 0U})) {
      if (errno == EAGAIN) {
        watch_.await_writable();
        return false;
      }
      if (number >= 0) {  // Too many descriptors are on their way.
        descriptor = {};
        region = {};
        message.kind = IpcMessage::Kind::unmappable;
        message.result = CUDA_ERROR_OPERATING_SYSTEM;
        continue;
      }
    }
    outgoing_.pop_front();
  }
  return true;
}

void Exporter::start_batch() {
  auto batch = std::make_shared<Batch>();
  batch->answers.reserve(batch_size);
  for (; !requests_.empty() && batch->requests.size() < batch_size; requests_.pop_front())
    batch->requests.push_back(requests_.front());
  DriverThread::exporting().add(
      [batch, domain = domain_.shared_from_this(), table = table_] { batch->run(domain->keys, *table); });
  batch_ = std::move(batch);
}

void Exporter::close() noexcept {
  requests_.clear();
  batch_ = nullptr;
  outgoing_.clear();
}

}  // namespace weft::detail::cuda

// Posting atomics, and launching the kernel that applies them.
#include "device/cuda/atomics.hpp"

#include "engine/text.hpp"

namespace weft::detail::cuda {

using device::detail::Inbox;
using device::detail::InboxEntry;

Atomics::Atomics(std::uint8_t ordinal)
    : device_(Device::get(ordinal)),
      entries_(device_, KernelMemory::Place::host, Inbox::capacity * sizeof(InboxEntry)),
      words_(device_, KernelMemory::Place::host, sizeof(Words)),

      stream_(device_.take_stream()),
      inbox_{entries_.at<InboxEntry>(), &words_.at<Words>()->posted, device_.count_of(stream_),
             reinterpret_cast<Inbox::State*>(device_.take_zeroed_memory(sizeof(Inbox::State)))} {
  device_.load_kernels();
  words_.at<Words>()->posted = stream_.count;
}

Ticket Atomics::post(const InboxEntry& entry) {
  const std::scoped_lock lock{mutex_};
  if (failure_) failure_.raise();
  if (stream_.count >= Inbox::capacity &&
      !device_.board().is_done(Board::ticket(stream_.line, stream_.count - Inbox::capacity + 1)))
    make_error(Errc::limit_exceeded, Inbox::capacity, " atomics are waiting for the GPU already").raise();
  entries_.at<InboxEntry>()[stream_.count % Inbox::capacity] = entry;
  // Sequentially consistent, with the kernel's fence: if one has yet to start, it will see this entry. So however long
  // other kernels keep it out, no more launches pile up.
  Words& words = *words_.at<Words>();
  std::atomic_ref{words.posted} = ++stream_.count;
  if (std::atomic_ref{words.started} == launches_) {
    const InContext in{device_.context()};
    try {
      device_.launch(stream_.handle, 1, 1, kernels::Drain{inbox_, &words.started, launches_ + 1});
    } catch (...) {
      std::atomic_ref{words.posted} = --stream_.count;
      write_off(Error::from_current_exception());
      throw;
    }
    ++launches_;
  }
  return Board::ticket(stream_.line, stream_.count);
}

void Atomics::check_health() {
  const std::scoped_lock lock{mutex_};
  const InContext in{device_.context()};
  const CUresult result = driver().cuStreamQuery(stream_.handle);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
    write_off(cuda::failure_of(result, "apply an atomic on the GPU"));
}

void Atomics::write_off(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  applied_before_failure_ = device_.board().count(stream_.line);
  device_.write_off(stream_);
}

Error Atomics::failure_of(Ticket ticket) {
  const std::scoped_lock lock{mutex_};
  return ticket > Board::ticket(stream_.line, applied_before_failure_) ? failure_ : Error{};
}

}  // namespace weft::detail::cuda

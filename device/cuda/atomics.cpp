// Posting atomics, and launching the kernel that applies them.
#include "device/cuda/atomics.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::cuda {

using device::detail::Inbox;
using device::detail::InboxEntry;

namespace {

Stream stream_for_atomics(Device& device) {
  device.load_kernels();
  return device.take_stream(*device.kind_for_kernels(false, false));
}

}  // namespace

Atomics::Atomics(std::uint8_t ordinal)
    : device_(Device::get(ordinal)),
      entries_(device_, KernelMemory::Place::host, Inbox::capacity * sizeof(InboxEntry)),
      results_(device_, KernelMemory::Place::host, Inbox::capacity * sizeof(std::uint64_t)),
      words_(device_, KernelMemory::Place::host, sizeof(Words)),
      stream_(stream_for_atomics(device_)),
      inbox_{entries_.at<InboxEntry>(), &words_.at<Words>()->posted, device_.count_of(stream_),
             reinterpret_cast<Inbox::State*>(device_.take_zeroed_memory(sizeof(Inbox::State)))} {
  for (std::uint32_t place = 0; place < Inbox::capacity; ++place) free_results_.push_back(place);
  words_.at<Words>()->posted = stream_.count;
}

void Atomics::post(GpuJob& job, std::byte* word, const AtomicRequest& request) {
  static_assert(InboxEntry::swap == static_cast<int>(AtomicKind::swap) &&
                InboxEntry::compare_swap == static_cast<int>(AtomicKind::compare_swap));
  const std::scoped_lock lock{mutex_};
  if (failure_) failure_.raise();
  // Each entry that is still to be applied holds a result's place, so with one of those there is room in the ring too.
  if (free_results_.empty())
    make_error(Errc::limit_exceeded, Inbox::capacity, " atomics are waiting for the GPU already").raise();
  job.result = free_results_.back();
  free_results_.pop_back();
  entries_.at<InboxEntry>()[stream_.count % Inbox::capacity] = {
      reinterpret_cast<std::uint64_t*>(word), results_.at<std::uint64_t>() + job.result, request.operand,
      request.expected, static_cast<std::uint64_t>(request.kind)};
  // Sequentially consistent, with the kernel's fence: if one has yet to start, it will see this entry. So however long
  // other kernels keep it out, no more launches pile up.
  Words& words = *words_.at<Words>();
  std::atomic_ref{words.posted} = ++stream_.count;
  if (std::atomic_ref{words.started} == launches_) {
    try {
      const PrimaryTurn turn;
      const Stream& stream = stream_in(turn);
      const InContext in{stream.context};
      device_.launch(stream, 1, 1, kernels::Drain{inbox_, &words.started, launches_ + 1});
    } catch (...) {
      std::atomic_ref{words.posted} = --stream_.count;
      write_off(Error::from_current_exception());
      throw;
    }
    ++launches_;
  }
  job.ticket = CompletionBoard::ticket(stream_.line, stream_.count);
}

const Stream& Atomics::stream_in(const PrimaryTurn& turn) {
  if (turn || device_.kind_for_kernels(false, true) == stream_.kind) return stream_;
  if (!on_detour_) on_detour_ = device_.take_stream(Stream::Kind::auxiliary);
  return *on_detour_;
}

void Atomics::check_health() {
  const std::scoped_lock lock{mutex_};
  const PrimaryTurn turn;
  const Stream& stream = !turn && on_detour_ ? *on_detour_ : stream_;
  if (!turn && stream.kind == Stream::Kind::primary) return;
  const InContext in{stream.context};
  const CUresult result = driver().cuStreamQuery(stream.handle);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
    write_off(failure_of(result, "apply an atomic on the GPU"));
}

void Atomics::write_off(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  applied_before_failure_ = device_.board().count(stream_.line);
  device_.write_off(stream_);
}

void Atomics::collect(GpuJob& job) {
  const std::scoped_lock lock{mutex_};
  if (job.ticket > CompletionBoard::ticket(stream_.line, applied_before_failure_)) job.failure = failure_;
  free_results_.push_back(static_cast<std::uint32_t>(job.result));
  job.result = results_.at<std::uint64_t>()[job.result];
}

}  // namespace weft::detail::cuda

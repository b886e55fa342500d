// Making device counters, and having a stream wait for one.
#include "device/actor/handle_setup.hpp"
#include "device/api/backend.hpp"
#include "device/cuda/pointers.hpp"

namespace weft {
namespace detail::cuda {
namespace {

constexpr const char* operation_name = "make_device_counters";

class Counters final : public CountersCore {
 public:
  Counters(WorkerCore& worker, Device& device, std::shared_ptr<CountersState> state)
      : worker_(worker.shared_from_this()), device_(device), state_(std::move(state)) {}
  ~Counters() override { drop_on_worker(*worker_, std::move(state_)); }

  void launch_wait(CUstream_st* stream, std::uint32_t index, std::uint64_t target, device::Status* status,
                   std::uint64_t limit_ns) override {
    if (status != nullptr && PointerFacts::of(status).memory_type == 0)
      Error{Errc::invalid_argument, "wait_on: the status must be in GPU memory or pinned"}.raise();
    const InContext in{device_.context()};
    device_.launch(Stream{.handle = stream}, 1, 1, kernels::Wait{handle, target, limit_ns, status, index});
  }

 private:
  std::shared_ptr<WorkerCore> worker_;
  Device& device_;
  std::shared_ptr<CountersState> state_;
};

class MakeCounters final : public HandleSetup<DeviceCounters> {
 public:
  MakeCounters(WorkerCore& worker, Device& device, const LocalBytes& words, std::span<const Endpoint> sources)
      : HandleSetup(worker, device, operation_name),
        words_(words),
        allocation_(*words.region->gpu()),
        sources_(sources.begin(), sources.end()) {}

 private:
  void build() override {
    for (const Endpoint& source : sources_) state_->sources.emplace_back(*Peer::of(source));
    for (Peer& peer : worker_.peers()) {
      if (sources_.empty() && !peer.has_ended()) state_->sources.emplace_back(peer);
    }
    for (CountersState::Source& source : state_->sources) source.peer->lifecycle().wait_until_gone(source);
    state_->peer_status.emplace(device_, KernelMemory::Place::host, sizeof(device::detail::PeerStatus));
    const KernelMemory& memory = state_->on_gpu.emplace(device_, KernelMemory::Place::gpu, elements_offset(1));
    const GpuCopy zeros{memory.at(), make_image(memory.size()), memory.size()};
    upload({&zeros, 1});
  }

  DeviceCounters conclude() override {
    auto core = std::make_shared<Counters>(worker_, device_, state_);
    core->allocation = allocation_;
    const KernelMemory& on_gpu = *state_->on_gpu;
    core->handle = {.words = reinterpret_cast<std::uint64_t*>(words_.data),
                    .cached_status = on_gpu.at<device::detail::CachedPeerStatus>(cached_status_offset),
                    .arrivals = on_gpu.at<std::uint64_t>(),
                    .peer_status = state_->peer_status->at<device::detail::PeerStatus>(),
                    .inbox = Atomics::get(device_.ordinal()).inbox(),
                    .word_count = static_cast<std::uint32_t>(words_.size / sizeof(std::uint64_t))};
    DeviceActor::of(worker_).add(state_);
    DeviceCounters counters;
    Internals::core(counters) = std::move(core);
    return counters;
  }

  void clear() noexcept override {
    state_.reset();
    sources_.clear();
  }

  LocalBytes words_;
  GpuAllocation allocation_;
  std::vector<Endpoint> sources_;
  std::shared_ptr<CountersState> state_ = std::make_shared<CountersState>();
};

Future<DeviceCounters> start(WorkerCore& worker, const Slice& words, std::span<const Endpoint> sources) {
  const LocalBytes bytes = resolve_for_kernels(words, true, "the slice");
  if (bytes.size == 0 || bytes.size % 8 != 0 || bytes.size / 8 > UINT32_MAX)
    make_error(Errc::invalid_argument, "the slice has ", bytes.size, " bytes, and must have 8 for each counter.")
        .raise();
  if (address_of(bytes.data) % 8 != 0)
    make_error(Errc::misaligned, "the slice at offset ", words.offset(), " is not 8-byte aligned.").raise();
  for (const Endpoint& source : sources) {
    if (!source || &Peer::of(source)->worker() != &worker)
      Error{Errc::invalid_argument, "a source is empty, or an endpoint of another worker."}.raise();
  }
  return launch<MakeCounters>(*worker.executor, worker, prepare_for_kernels(bytes.region->location().device), bytes,
                              sources);
}

}  // namespace
}  // namespace detail::cuda

Future<DeviceCounters> make_device_counters(const Worker& worker, const Slice& words,
                                            std::span<const Endpoint> sources) {
  return detail::cuda::start_setup<DeviceCounters>(detail::cuda::operation_name, worker, [&](detail::WorkerCore& core) {
    return detail::cuda::start(core, words, sources);
  });
}

}  // namespace weft

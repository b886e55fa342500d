// Making, flushing and dropping a device list. Its elements are checked on the caller's thread, and given their routes
// on the worker.
#include <map>
#include <ranges>

#include "device/actor/handle_setup.hpp"
#include "device/api/backend.hpp"
#include "device/ipc/ipc_lane.hpp"

namespace weft {
namespace detail::cuda {
namespace {

using device::detail::PeerStatus;
constexpr const char* operation_name = "make_device_list";

class ListFlush final : public Operation<void>, DeviceActor::Barrier {
 public:
  ListFlush(WorkerCore& worker, std::shared_ptr<ListState> list)
      : Operation(*worker.executor), worker_(worker), list_(std::move(list)) {}

 private:
  void start() override {
    if (worker_.is_stopping()) return on_passed(WorkerCore::destroyed());
    DeviceActor::of(worker_).await(*this, *list_);
  }
  void stop(Errc reason) override {
    unlink();
    on_passed(stopped(reason));
  }
  void on_passed(const Error& cause) override {
    Error named = cause ? error(cause) : Error{};
    list_.reset();
    if (named) return finish_with(std::move(named));
    finish();
  }
  [[nodiscard]] std::string describe() const override { return "flush of a device list"; }

  WorkerCore& worker_;
  std::shared_ptr<ListState> list_;
};

/// For a list that the worker's device actor has.
class OpenList final : public ListCore {
 public:
  OpenList(WorkerCore& worker, std::shared_ptr<ListState> state)
      : worker_(worker.shared_from_this()), state_(std::move(state)) {}
  ~OpenList() override { drop_on_worker(*worker_, std::move(state_)); }

  Future<void> flush() override { return launch<ListFlush>(*worker_->executor, *worker_, state_); }

 private:
  std::shared_ptr<WorkerCore> worker_;
  std::shared_ptr<ListState> state_;
};

struct CheckedElement {
  std::byte* local;  ///< Null if it has none.
  std::uint64_t local_size;
  RemoteSlice remote;

  [[nodiscard]] const RemoteState& key() const noexcept { return *RemoteState::of(remote.detail_region()); }
};

using Allocations = std::map<std::uint64_t, GpuAllocation>;

class MakeList final : public HandleSetup<DeviceList> {
 public:
  MakeList(WorkerCore& worker, Device& device, std::vector<CheckedElement> elements, Allocations local)
      : HandleSetup(worker, device, operation_name), elements_(std::move(elements)), allocations_(std::move(local)) {}

 private:
  /// The way to one key.
  struct Way {
    Endpoint peer;  ///< Empty for the context's own memory.
    GpuAccess reach;
    std::uint32_t link = 0;
    std::uint32_t key = 0;
    std::size_t first_element = 0;
    std::size_t elements = 0;
  };
  using KeyName = std::tuple<ContextId, std::uint64_t, std::uint64_t>;
  static KeyName name_of(const RemoteState& key) { return {key.context, key.handle.id(), key.handle.secret}; }

  void build() override {
    ways_.clear();
    bool must_wait = false;
    for (std::size_t index = 0; index < elements_.size(); ++index) {
      const auto [place, is_new] = ways_.try_emplace(name_of(elements_[index].key()));
      if (is_new) place->second = find_way(index);
      ++place->second.elements;
      must_wait |= place->second.reach.state == GpuAccess::State::asked_for;
    }
    if (must_wait) return try_again();
    state_->pause.emplace();
    make_flows();
    fill_and_upload();
  }

  /// The latest open endpoint that reaches a context.
  [[nodiscard]] Peer* find_peer(const ContextId& context) const {
    for (Peer& peer : std::views::reverse(worker_.peers())) {
      if (peer.context == context && peer.is_open()) return &peer;
    }
    return nullptr;
  }

  [[nodiscard]] GpuAccess reach(Peer* peer, const RemoteState& key) const {
    if (!key.location.is_gpu()) return GpuAccess::unmappable("host memory");
    if (key.is_grant) return GpuAccess::unmappable("a grant, which could not be taken back from a kernel");
    if (peer == nullptr) {
      const KeyView view = KeyView::of(worker_.domain.keys.public_table(), key.handle);
      const Refusal refusal = view.check(Access::write, 0, 0);
      return refusal == Refusal::none ? reach_in_process(view, device_.ordinal()) : GpuAccess::refused(refusal);
    }
    auto* lane = static_cast<IpcLane*>(peer->gpu_lane());
    if (lane == nullptr) return GpuAccess::unmappable("there is no cuda_ipc lane: " + peer->no_gpu_lane());
    GpuAccess found = lane->reach(key.handle, Access::write, 0, device_.ordinal());
    if (found.state == GpuAccess::State::unmappable && !worker_.config.allow_fallback)
      make_error(Errc::fallback_forbidden, "WEFT_FALLBACK is error, and GPU memory cannot be mapped: ", found.reason)
          .raise();
    return found;
  }

  [[nodiscard]] Way find_way(std::size_t index) const {
    const RemoteState& key = elements_[index].key();
    Peer* peer = find_peer(key.context);
    Way way{.peer = peer != nullptr ? peer->handle() : Endpoint{}, .reach = {}, .first_element = index};
    if (peer != nullptr || key.context == worker_.domain.id) way.reach = reach(peer, key);
    const bool is_own_and_dead = key.context == worker_.domain.id && way.reach.state == GpuAccess::State::refused;
    if (peer == nullptr && !way.reach.takes_atomics() && !is_own_and_dead) {
      refuse({Errc::wrong_peer,
              "has a key that none of the worker's open endpoints reaches. Connect to its context first."},
             "element ", index);
    }
    if (way.reach.state == GpuAccess::State::refused)
      refuse(why_refused(way.reach.refusal, key.is_grant), "element ", index, ":");
    return way;
  }

  void make_flows() {
    std::map<ContextId, std::uint32_t> links;
    for (auto& [name, way] : ways_)
      way.link = links.try_emplace(std::get<ContextId>(name), static_cast<std::uint32_t>(links.size())).first->second;
    auto* peer_statuses =
        state_->peer_statuses.emplace(device_, KernelMemory::Place::host, (links.size() + 1) * sizeof(PeerStatus))
            .at<PeerStatus>();
    for (auto& [name, way] : ways_) {  // They are in the order of their contexts.
      if (way.link == state_->batchers.size())
        state_->batchers.emplace_back(way.peer, peer_statuses[way.link + 1], peer_statuses[0]);
      PostBatcher& batcher = state_->batchers[way.link];
      const CheckedElement& element = elements_[way.first_element];
      way.key = static_cast<std::uint32_t>(batcher.keys.size());
      Internals::state(batcher.keys.emplace_back()) = Ref<Counted>{element.remote.detail_region()};
      const bool is_mapped = way.reach.is_mapped();
      if (is_mapped) batcher.mapped_keys.emplace_back(element.key().handle, way.reach.import);
      if (const auto& target = way.reach.in_process; is_mapped && target)
        allocations_.emplace(target->first_buffer, *target);
      state_->has_queued |= !way.reach.takes_atomics();
    }
  }

  void fill_and_upload() {
    using device::detail::Element;
    const KernelMemory& memory =
        state_->on_gpu.emplace(device_, KernelMemory::Place::gpu,
                               elements_offset(state_->batchers.size() + 1) + elements_.size() * sizeof(Element));
    const std::size_t channel_states = worker_.config.channels * sizeof(device::detail::ChannelState);
    std::byte* image = make_image(memory.size() + channel_states);
    auto* next = reinterpret_cast<Element*>(image + elements_offset(state_->batchers.size() + 1));
    for (const CheckedElement& element : elements_) {
      const Way& way = ways_.at(name_of(element.key()));
      const RemoteSlice& remote = element.remote;
      const bool is_mapped = way.reach.is_mapped();
      std::byte* const mapped = way.reach.view.resolve(Access::write, remote.offset(), remote.size());
      if (is_mapped && mapped == nullptr) why_refused(Refusal::out_of_bounds, false).raise();
      const std::uint64_t address = is_mapped ? address_of(mapped) : element.key().misalignment + remote.offset();
      *next++ = {.local = element.local,
                 .mapped = mapped,
                 .local_size = element.local_size,
                 .remote_size = remote.size(),
                 .key_offset = remote.offset(),
                 .link = way.link,
                 .misalignment = static_cast<std::uint16_t>(address % 8),
                 .is_on_this_gpu = static_cast<std::uint8_t>(is_mapped && way.reach.how.is_on_same_gpu),
                 .takes_atomics = static_cast<std::uint8_t>(way.reach.takes_atomics())};
      state_->targets.push_back({&state_->batchers[way.link], way.key, remote.offset(), remote.size()});
    }
    bool are_new = false;
    state_->channels = DeviceActor::of(worker_).channels_on(device_, are_new);
    // Uploads keep their order, so a list that finds the channels there need not wait for their zeros.
    const std::array<GpuCopy, 2> copies{
        {{memory.at(), image, memory.size()}, {state_->channels->state().at(), image + memory.size(), channel_states}}};
    upload(std::span{copies}.first(are_new ? 2 : 1));
  }

  [[nodiscard]] std::string explain() const {
    std::map<std::pair<std::string, std::string>, std::size_t> counts;
    for (const auto& [name, way] : ways_) {
      const std::string route = !way.reach.is_mapped() ? "queued for the device actor: " + way.reach.reason
                                : way.reach.takes_atomics()
                                    ? "mapped, so kernels write them"
                                    : "mapped, but counters are queued: the bus carries no atomics";
      counts[{way.peer ? way.peer.name() : "this context", route}] += way.elements;
    }
    std::string text =
        concat("device list on GPU ", device_.ordinal(), ", with ", worker_.config.channels, " channels\n");
    for (const auto& [what, count] : counts)
      text += concat("  to ", what.first, ": ", count, count == 1 ? " element, " : " elements, ", what.second, "\n");
    return text;
  }

  DeviceList conclude() override {
    DeviceActor::of(worker_).add(state_);
    auto core = std::make_shared<OpenList>(worker_, state_);
    const KernelMemory& on_gpu = *state_->on_gpu;
    core->handle = {.elements = on_gpu.at<device::detail::Element>(elements_offset(state_->batchers.size() + 1)),
                    .cached_status = on_gpu.at<device::detail::CachedPeerStatus>(cached_status_offset),
                    .arrivals = on_gpu.at<std::uint64_t>(),
                    .peer_statuses = state_->peer_statuses->at<PeerStatus>(),
                    .channels = state_->channels->handle(),
                    .element_count = static_cast<std::uint32_t>(elements_.size()),
                    .id = state_->id};
    for (const auto& [id, allocation] : allocations_) core->allocations.push_back(allocation);
    core->gpu = device_.ordinal();
    core->explanation = explain();
    DeviceList list;
    Internals::core(list) = std::move(core);
    return list;
  }

  void clear() noexcept override {
    state_.reset();
    ways_.clear();
    elements_.clear();
  }

  std::vector<CheckedElement> elements_;
  Allocations allocations_;
  std::map<KeyName, Way> ways_;
  std::shared_ptr<ListState> state_ = std::make_shared<ListState>();
};

std::uint8_t current_gpu() {
  CUcontext context = nullptr;
  CUdevice device = 0;
  require_driver();
  if (driver().cuCtxGetCurrent(&context) != CUDA_SUCCESS || context == nullptr) {
    Error{Errc::invalid_argument,
          "no element has local memory, and this thread has no current CUDA context, so there is no telling which GPU "
          "the list is for. Call cudaSetDevice first."}
        .raise();
  }
  check(driver().cuCtxGetDevice(&device), "find the current GPU");
  return static_cast<std::uint8_t>(device);
}

Future<DeviceList> start(WorkerCore& worker, std::span<const Element> elements) {
  if (elements.empty()) Error{Errc::invalid_argument, "the list is empty."}.raise();
  if (elements.size() > INT32_MAX)
    make_error(Errc::limit_exceeded, "a list has at most ", INT32_MAX, " elements.").raise();
  std::optional<Location> location;
  Allocations allocations;
  std::vector<CheckedElement> checked;
  checked.reserve(elements.size());
  for (const auto& [local, remote] : elements) {
    const std::size_t index = checked.size();
    const RemoteState* key = RemoteState::of(remote.detail_region());
    const ContextId owner = key != nullptr ? key->context : ContextId{};
    if (resolve(remote, owner, Access::write) == nullptr)
      refuse(why_unusable(remote, owner, Access::write), "element ", index);
    LocalBytes bytes;
    if (local.detail_region() != nullptr || local.size() != 0) {
      bytes = resolve_for_kernels(local, false, "element ", index, "'s local side");
      allocations.emplace(bytes.region->gpu()->id, *bytes.region->gpu());
      if (!location) location = bytes.region->location();
      if (!location->mixes_with(bytes.region->location())) {
        make_error(Errc::mixed_memory, "element ", index, " has its local side in ", bytes.region->location().name(),
                   ", but the earlier ones in ", location->name(), ". Make two lists.")
            .raise();
      }
    }
    checked.push_back({bytes.data, bytes.size, remote});
  }
  Device& device = prepare_for_kernels(location ? location->device : current_gpu());
  return launch<MakeList>(*worker.executor, worker, device, std::move(checked), std::move(allocations));
}

}  // namespace
}  // namespace detail::cuda

Future<DeviceList> make_device_list(const Worker& worker, std::span<const Element> elements) {
  return detail::cuda::start_setup<DeviceList>(detail::cuda::operation_name, worker, [&](detail::WorkerCore& core) {
    return detail::cuda::start(core, elements);
  });
}

}  // namespace weft

// Opening devices, registering memory with them, and reading their events.
#include "transports/verbs/card.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <bit>

#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

/// Any peer may use a registration's rkey, which is easy to guess and soon reused. So its address is what a peer has to
/// know. The shift keeps huge pages aligned.
std::uint64_t secret_shift(std::uint64_t size) {
  const std::uint64_t alignment = std::clamp<std::uint64_t>(std::bit_floor(size), 64 * kib, 1024 * mib);
  return (random_value<std::uint64_t>() >> 1U) / alignment * alignment;
}

void close_card(Card* card) {
  if (!card->is_inherited()) delete card;
}

/// It ends in a null. Null if there can be no device.
Owned<ibv_device*> list_devices() {
  // Asking libibverbs on a machine without RDMA has the kernel look for modules, which takes milliseconds.
  if (::access("/sys/class/infiniband_verbs", F_OK) != 0 || !load_library().empty()) return nullptr;
  return Owned<ibv_device*>{ibv_get_device_list(nullptr)};
}

}  // namespace

Card::Card(ibv_device* device) : forks_(forks_so_far), context_(ibv_open_device(device)) {
  if (!context_) {
    make_error(Errc::unreachable, "it cannot be opened: ", system_message(errno),
               ". Check the rights on /dev/infiniband")
        .raise();
  }
  // Kernels before 5.12 would hand registered pages to a forked child, and leave the parent with copies.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  if (const int error = ibv_query_device(context(), &limits_)) throw_device_error(context(), "describe itself", error);
  if (::fcntl(context_->async_fd, F_SETFL, O_NONBLOCK) != 0) throw_device_error(context(), "report its events", errno);
  domain_ = own(ibv_alloc_pd(context()), context(), "make a protection domain");

  // Only trying tells whether it has reliable queue pairs.
  const auto queue = own(ibv_create_cq(context(), 2, nullptr, nullptr, 0), context(), "make a completion queue");
  ibv_qp_init_attr attributes{};
  attributes.send_cq = attributes.recv_cq = queue.get();
  attributes.cap = {1, 1, 1, 1, 0};
  static_cast<void>(create_qp(domain(), attributes));

  register_proof_page();
  has_data_direct_ = !data_direct_path(context()).empty();
  flush_page_ = Mapping::anonymous(flush_bytes + cache_line);
  const std::uint64_t address = flush_source_.address_of(flush_page_.data());
  const unsigned rights =
      IBV_ACCESS_REMOTE_READ | (has_atomics() ? IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE : 0);
  flush_source_.region =
      own(ibv_reg_mr_iova2(domain(), flush_page_.data(), flush_bytes, address, rights | forced_access_), context(),
          "register memory");
  flush_landing_ = register_memory(flush_page_.data() + flush_bytes, cache_line, IBV_ACCESS_LOCAL_WRITE);
  windows_.emplace(domain(), limits_);
}

/// The firmware of some cards takes no key with strict ordering, and only trying tells.
void Card::register_proof_page() {
  constexpr unsigned rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  constexpr std::size_t size = 128U << largest_mtu;
  proof_memory_ = Mapping::anonymous(size);
  proof_page_.region.reset(ibv_reg_mr_iova2(domain(), proof_memory_.data(), size, 0, rights));
  if (proof_page_.region) return;
  forced_access_ = IBV_ACCESS_RELAXED_ORDERING;
  proof_page_.region = own(ibv_reg_mr_iova2(domain(), proof_memory_.data(), size, 0, rights | forced_access_),
                           context(), "register memory");
}

/// A read flushes only the writes that took its own way to a GPU. So the first registration decides between Data Direct
/// and the card's own function, and all that the card writes on that GPU goes the same way.
bool Card::register_directly(Registration& made, std::byte* data, std::size_t size, unsigned access,
                             const GpuAllocation& gpu) {
  if (!has_data_direct_) return false;
  std::atomic<GpuWay>& way = gpu_ways_[gpu.device];
  if (way == GpuWay::own_function) return false;
  const Result<DmaBuf> buffer = Gpus::get()->export_dma_buf(gpu, data, size, DmaBuf::Way::pcie);
  const std::uint64_t before = buffer ? (*buffer).offset : 0;
  if (buffer) {
    made.region.reset(register_data_direct(domain(), before + size, made.address_of(data) - before,
                                           (*buffer).file.get(), static_cast<int>(access & ~IBV_ACCESS_MW_BIND)));
  }
  std::string refusal = made.region ? "" : buffer ? system_message(errno) : buffer.message();
  GpuWay undecided = GpuWay::undecided;
  way.compare_exchange_strong(undecided, made.region ? GpuWay::data_direct : GpuWay::own_function);
  if (before != 0 && (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) != 0)
    refusal = "it does not begin at a page, and peers would reach the bytes before it";
  if (way == GpuWay::data_direct && refusal.empty()) return true;
  made.region.reset();
  if (way == GpuWay::own_function || (access & IBV_ACCESS_LOCAL_WRITE) == 0) return false;
  make_error(Errc::out_of_resources, ibv_get_device_name(context()->device),
             " cannot register a piece of GPU memory for Data Direct: ", refusal)
      .raise();
}

Registration Card::register_memory(std::byte* data, std::size_t size, unsigned access, const GpuAllocation* gpu) {
  access |= forced_access_;
  const bool is_remote = (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) != 0;
  Registration made{nullptr, is_remote ? secret_shift(size) : 0};
  std::string no_dma_buf;
  if (gpu != nullptr) {
    if (!Gpus::get()->allows_rdma(gpu->device))
      make_error(Errc::unreachable, "GPU ", gpu->device, " has no GPUDirect RDMA").raise();
    if (register_directly(made, data, size, access, *gpu)) return made;
    const Result<DmaBuf> buffer = Gpus::get()->export_dma_buf(*gpu, data, size, DmaBuf::Way::usual);
    if (buffer) {
      made.region.reset(ibv_reg_dmabuf_mr(domain(), (*buffer).offset, size, made.address_of(data), (*buffer).file.get(),
                                          static_cast<int>(access & ~IBV_ACCESS_MW_BIND)));
    }
    if (made.region) return made;
    no_dma_buf = concat(" of GPU memory by dma-buf (", buffer ? system_message(errno) : buffer.message(),
                        "), nor by the module nvidia-peermem");
  }
  made.region.reset(ibv_reg_mr_iova2(domain(), data, size, made.address_of(data), access));
  if (made.region) return made;
  const int error = errno;
  throw_device_error(context(), concat("register ", gpu != nullptr ? "a piece" + no_dma_buf : "memory"), error);
}

void Card::register_address_space() {
  constexpr unsigned needed = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
  ibv_device_attr_ex device{};
  const verbs_context* calls = verbs_get_ctx_op(context(), query_device_ex);
  if (calls == nullptr || calls->query_device_ex(context(), nullptr, &device, sizeof device) != 0 ||
      (device.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT) == 0 ||
      (device.odp_caps.per_transport_caps.rc_odp_caps & needed) != needed)
    return;
  address_space_.region.reset(
      ibv_reg_mr_iova2(domain(), nullptr, SIZE_MAX, 0, IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE | forced_access_));
}

/// A page fault on the card would stall its queue pair, or break it where the pages are a driver's.
const Registration* Card::page_in(std::byte* data, std::uint64_t size, bool is_written) {
  std::call_once(has_tried_paging_, [this] { register_address_space(); });
  if (!address_space_.region) return nullptr;
  ibv_sge pages = address_space_.piece(data, size);
  const auto advice = is_written ? IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE : IBV_ADVISE_MR_ADVICE_PREFETCH;
  return ibv_advise_mr(domain(), advice, IBV_ADVISE_MR_FLAG_FLUSH, &pages, 1) == 0 ? &address_space_ : nullptr;
}

bool Card::is_inherited() const noexcept { return forks_ != forks_so_far; }

/// Records an event, and says whether the listeners have to be woken for it.
bool Card::note(const ibv_async_event& event) {
  // A pair cannot be destroyed before its event is acknowledged.
  const auto async_state = [&] { return static_cast<QpAsyncState*>(event.element.qp->qp_context); };
  switch (event.event_type) {
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      async_state()->is_drained = true;
      return false;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      async_state()->has_failed = true;
      return true;
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
      is_dead_ = true;
      [[fallthrough]];
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
      ++port_events_;
      return true;
    default:
      return false;
  }
}

void Card::read_events() {
  const std::scoped_lock lock{listeners_mutex_};
  bool must_notify = false;
  for (ibv_async_event event{}; ibv_get_async_event(context(), &event) == 0; ibv_ack_async_event(&event))
    must_notify |= note(event);
  if (errno != EAGAIN && errno != EINTR) must_notify = note({.element = {}, .event_type = IBV_EVENT_DEVICE_FATAL});
  if (!must_notify) return;
  for (const int wakeup : wakeups_) ring_event_fd(wakeup);
}

void Card::add_listener(int wakeup) {
  const std::scoped_lock lock{listeners_mutex_};
  wakeups_.push_back(wakeup);
}

void Card::remove_listener(int wakeup) {
  const std::scoped_lock lock{listeners_mutex_};
  std::erase(wakeups_, wakeup);
}

std::vector<PortDescription> CardRegistry::ports(const Config& config) {
  const std::scoped_lock lock{mutex_};
  std::vector<PortDescription> found;
  const Owned<ibv_device*> devices = list_devices();
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device) {
    const std::string name = ibv_get_device_name(*device);
    const Result<void> described = attempt([&] {
      std::shared_ptr<Card>& card = open_[name];
      if (!card || card->is_dead() || card->is_inherited()) card = {new Card{*device}, close_card};
      for (PortDescription& port : describe_ports(card->context(), config)) found.push_back(std::move(port));
    });
    if (described) continue;
    PortFacts unopened;
    unopened.device = name;
    unopened.obstacle = described.message();
    found.push_back(describe_port(unopened, {}, config));
  }
  return found;
}

std::shared_ptr<Card> CardRegistry::of(const PortDescription& port) {
  const std::scoped_lock lock{mutex_};
  return open_.at(port.device.name);
}

bool CardRegistry::may_apply_atomics(const Card& card) noexcept {
  const Card* first = nullptr;
  return card.has_atomics() && (applier_.compare_exchange_strong(first, &card) || first == &card);
}

bool CardRegistry::has_devices() {
  const Owned<ibv_device*> devices = list_devices();
  return devices && *devices != nullptr;
}

}  // namespace weft::detail::verbs

// Opening an endpoint, the calls on it, and tying registrations to the lives of regions and keys.
#include "transports/fabric/port.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sched.h>
#include <sys/mman.h>

#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::fabric {
namespace {

// What libfabric has gained since 1.17, whose headers are enough to build this.
constexpr int option_cuda_calls = FI_OPT_FI_HMEM_P2P + 2, option_shared_memory = FI_OPT_FI_HMEM_P2P + 3;
constexpr int option_efa_emulates_reads = -(0xefa << 16) + 1, option_efa_emulates_writes = -(0xefa << 16) + 2;
constexpr std::uint64_t from_dma_buf = std::uint64_t{1} << 40U;
struct DmaBufRange {
  int file;
  std::uint64_t offset;
  std::size_t size;
  void* base;
};
struct CxiDomainCalls {
  std::array<void (*)(), 2> others;
  int (*enable_hybrid_mr_desc)(fid* domain, bool is_on);
};
/// Leaves zeroed room for the fields that a newer library reads or writes.
template <class Struct>
struct WithRoom : Struct {
  std::array<std::uint64_t, 8> room;
};

/// Past these a port is closed, and its rails begin afresh on a new one.
constexpr std::size_t most_stale_keys = 16 * 1024, most_addresses = 128 * 1024;
constexpr unsigned most_tries_for_a_key = 16;

/// The ports that know a region or a key. Its address stands for that memory there.
class Ties final : MemoryAttachment, public Pooled {
 public:
  static Ties* find(const Attachments& attachments) noexcept { return static_cast<Ties*>(attachments.find(&tag)); }
  static Ties& of(Attachments& attachments) {
    if (Ties* known = find(attachments)) return *known;
    static constinit ProcessMutex making;
    const std::scoped_lock lock{making};
    if (find(attachments) == nullptr) attachments.add(*new Ties);
    return *find(attachments);
  }

  void add(Port& port) {
    const std::scoped_lock lock{mutex_};
    std::erase_if(ports_, [&](const Known& each) { return each.address == &port || each.port.expired(); });
    ports_.push_back({&port, port.weak_from_this()});
  }

 private:
  struct Known {
    const Port* address;
    std::weak_ptr<Port> port;
  };

  Ties() noexcept : MemoryAttachment(&tag) {}
  void end() noexcept override {
    for (const Known& each : ports_) {
      if (const std::shared_ptr<Port> port = each.port.lock()) port->forget(this);
    }
    delete this;
  }

  static constexpr char tag = 0;
  std::mutex mutex_;
  PoolVector<Known> ports_;
};

}  // namespace

// Opening and closing.

Port::Port(const Device& device) : name_(device.name), info_(device.info), forks_(forks_so_far) {
  const SignalKeeper keeper;
  const auto make = [&]<class Object>(Owned<Object>& owner, const char* what, auto call) {
    Object* object = nullptr;
    check(call(&object), what);
    owner.reset(object);
  };
  make(fabric_, "be opened", [&](auto** out) { return Library::get().open_fabric(info_->fabric_attr, out, nullptr); });
  make(domain_, "be opened", [&](auto** out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  if (device.provider == "cxi") offer_descriptors_to_cxi();
  open_queue();
  fi_av_attr table{};
  table.type = FI_AV_TABLE;
  make(peers_, "keep addresses", [&](auto** out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  make(endpoint_, "make an endpoint",
       [&](auto** out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
  if (device.provider == "efa") {  // Which aborts the process where it has no queue to report a failure to.
    fi_eq_attr events{};
    make(events_, "report failures", [&](auto** out) { return fi_eq_open(fabric_.get(), &events, out, nullptr); });
    check(fi_ep_bind(endpoint_.get(), &events_->fid, 0), "report failures");
  }
  check(fi_ep_bind(endpoint_.get(), &peers_->fid, 0), "make an endpoint");
  check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "make an endpoint");
  set_options(device.provider);
  check(fi_enable(endpoint_.get()), "start an endpoint");
  std::size_t size = address_.bytes.size() - 1;
  check(fi_getname(&endpoint_->fid, address_.bytes.data(), &size), "tell its address");
  address_.size = size;
}

void Port::check(std::int64_t status, const char* what) const {
  if (status >= 0) return;
  make_error(Errc::unreachable, name_, " cannot ", what, ": ", Library::get().describe(static_cast<int>(-status)),
             status == -FI_ENOMEM ? ". Check `ulimit -l`" : "")
      .raise();
}

/// It ignores them otherwise. An endpoint takes the choice over when it is made.
void Port::offer_descriptors_to_cxi() {
  void* calls = nullptr;
  takes_descriptors_ = fi_open_ops(&domain_->fid, "dom_ops_v3", 0, &calls, nullptr) == 0 &&
                       static_cast<CxiDomainCalls*>(calls)->enable_hybrid_mr_desc(&domain_->fid, true) == 0;
}

void Port::open_queue() {
  fi_cq_attr attributes{};
  attributes.format = FI_CQ_FORMAT_MSG;
  attributes.wait_obj = FI_WAIT_FD;
  fid_cq* queue = nullptr;
  if (fi_cq_open(domain_.get(), &attributes, &queue, nullptr) != 0) {
    attributes.wait_obj = FI_WAIT_NONE;
    check(fi_cq_open(domain_.get(), &attributes, &queue, nullptr), "make a completion queue");
  }
  queue_.reset(queue);
  if (attributes.wait_obj != FI_WAIT_FD || fi_control(&queue->fid, FI_GETWAIT, &wait_fd_) != 0) wait_fd_ = -1;
}

void Port::set_options(const std::string& provider) {
  const auto forbid = [&](int option) {
    const bool is_permitted = false;
    return fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, option, &is_permitted, sizeof is_permitted);
  };
  const auto is_emulated = [&](int option) {
    bool answer = true;
    std::size_t size = sizeof answer;
    return fi_getopt(&endpoint_->fid, FI_OPT_ENDPOINT, option, &answer, &size) != 0 || answer;
  };
  // A CUDA call may wait for a kernel that waits for Weft. Where the provider cannot do without, Weft stages.
  reaches_gpus_ = (info_->caps & FI_HMEM) != 0 && forbid(option_cuda_calls) != -FI_EOPNOTSUPP;
  is_card_ = provider == "cxi" || (provider == "efa" && forbid(option_shared_memory) == 0 &&
                                   !is_emulated(option_efa_emulates_reads) && !is_emulated(option_efa_emulates_writes));
}

void Port::on_peer_attached() const noexcept {
  constexpr std::string_view scheme = "fi_shm://";
  if (std::string_view{address_.bytes.data()}.starts_with(scheme)) ::shm_unlink(&address_.bytes[scheme.size()]);
}

/// A worker that spins on `poll` would hardly ever let a plain waiter in.
std::unique_lock<std::mutex> Port::lock() noexcept {
  std::unique_lock held{mutex_, std::try_to_lock};
  if (held) return held;
  ++waiters_;
  held.lock();
  --waiters_;
  return held;
}

void Port::close() noexcept {
  if (forks_ == forks_so_far) {
    const auto held = lock();
    return close_locked();
  }
  // They are the parent's.
  is_closed_ = true;
  const auto leave = [](auto&... owners) { (static_cast<void>(owners.release()), ...); };
  for (auto& [owner, known] : registrations_) leave(known.region);
  leave(fabric_, events_, domain_, queue_, peers_, endpoint_);
}

void Port::close_locked() noexcept {
  if (is_closed_.exchange(true)) return;
  // Memory that is bound to the endpoint has to go before it, and buffers of posted receives after it.
  if (has_mode(FI_MR_ENDPOINT)) registrations_.clear();
  endpoint_.reset();
  registrations_.clear();
  ring_event_fd(bell_.get());
}

// Requests.

fi_addr_t Port::add_peer(const RawAddress& peer) {
  const auto held = lock();
  if (const auto known = known_peers_.find(peer); known != known_peers_.end()) return known->second;
  if (known_peers_.size() >= most_addresses) close_locked();
  fi_addr_t added = FI_ADDR_NOTAVAIL;
  const bool fits_format = info_->addr_format == FI_ADDR_STR || peer.size == address_.size;
  const bool is_added =
      !is_closed() && fits_format && fi_av_insert(peers_.get(), peer.bytes.data(), 1, &added, 0, nullptr) == 1;
  check(is_added ? 0 : -FI_EINVAL, "use the peer's address");
  return known_peers_[peer] = added;
}

int Port::post(Work& work) noexcept {
  const auto held = lock();
  if (is_closed()) return FI_EAGAIN;
  const fi_msg message{&work.local, &work.descriptor, 1, work.peer, &work, 0};
  const fi_rma_iov remote{work.address, work.local.iov_len, work.key};
  const fi_msg_rma access{&work.local, &work.descriptor, 1, work.peer, &remote, 1, &work, 0};
  ssize_t status = 0;
  switch (work.kind) {
    case Work::Kind::send:
      status = fi_sendmsg(endpoint_.get(), &message, FI_COMPLETION);
      break;
    case Work::Kind::receive:
      status = fi_recvmsg(endpoint_.get(), &message, FI_COMPLETION);
      break;
    case Work::Kind::write:  // Nothing orders two requests, so a signal waits until the bytes are in memory.
      status = fi_writemsg(endpoint_.get(), &access, FI_COMPLETION | FI_DELIVERY_COMPLETE);
      break;
    case Work::Kind::read:
      status = fi_readmsg(endpoint_.get(), &access, FI_COMPLETION);
  }
  return static_cast<int>(-status);
}

std::size_t Port::poll(std::span<Completion> out) noexcept {
  // Relaxed: it only gives way.
  while (waiters_.load(std::memory_order_relaxed) != 0) ::sched_yield();
  const std::scoped_lock held{mutex_};
  if (is_closed()) return 0;
  std::array<fi_cq_msg_entry, 32> entries;
  const ssize_t count = fi_cq_read(queue_.get(), entries.data(), std::min(entries.size(), out.size()));
  std::size_t filled = 0;
  const auto add = [&](const auto& entry, int error) {
    if (entry.op_context != nullptr && (entry.flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) == 0)
      out[filled++] = {static_cast<Work*>(entry.op_context), entry.len, error};
  };
  for (ssize_t index = 0; index < count; ++index) add(entries[static_cast<std::size_t>(index)], 0);
  if (count == -FI_EAVAIL) {
    WithRoom<fi_cq_err_entry> failure{};
    if (fi_cq_readerr(queue_.get(), &failure, 0) == 1) add(failure, failure.err != 0 ? std::abs(failure.err) : FI_EIO);
  } else if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR) {
    close_locked();
  }
  return filled;
}

bool Port::may_sleep() noexcept {
  const auto held = lock();
  fid* queue = &queue_->fid;
  return is_closed() || fi_trywait(fabric_.get(), &queue, 1) != -FI_EAGAIN;
}

void Port::check_health() noexcept {
  const auto held = lock();
  std::uint32_t event = 0;
  fi_eq_entry entry{};
  if (events_ && fi_eq_read(events_.get(), &event, &entry, sizeof entry, 0) == -FI_EAVAIL) close_locked();
}

// Memory.

Port::Owned<fid_mr> Port::register_memory(std::span<std::byte> memory, std::uint64_t access, const GpuAllocation* gpu) {
  check(is_closed() ? -FI_ESHUTDOWN : 0, "register memory");
  const iovec range{memory.data(), memory.size()};
  WithRoom<fi_mr_attr> attributes{};
  attributes.iov_count = 1;
  attributes.access = access;
  const std::size_t key_bits = 8 * std::clamp<std::size_t>(info_->domain_attr->mr_key_size, 1, 8);
  fid_mr* made = nullptr;
  const auto try_with = [&](const void* what, std::uint64_t flags) {
    attributes.mr_iov = static_cast<const iovec*>(what);
    int status = -FI_ENOKEY;
    for (int tries = 0; status == -FI_ENOKEY && tries < 4; ++tries) {
      if (!has_mode(FI_MR_PROV_KEY)) attributes.requested_key = random_value<std::uint64_t>() >> (64 - key_bits);
      status = fi_mr_regattr(domain_.get(), &attributes, flags, &made);
    }
    return status;
  };
  int status = -FI_ENOSYS;
  if (gpu != nullptr) {
    if (!reaches_gpus_ || !Gpus::get()->allows_rdma(gpu->device))
      make_error(Errc::unreachable, name_, " has no GPUDirect RDMA with GPU ", gpu->device).raise();
    Gpus::get()->prepare_for_rdma(*gpu);
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = gpu->device;
    const Result<DmaBuf> buffer = Gpus::get()->export_dma_buf(*gpu, memory.data(), memory.size(), DmaBuf::Way::usual);
    if (buffer && Library::get().version >= FI_VERSION(1, 20)) {
      const DmaBufRange part{(*buffer).file.get(), (*buffer).offset, memory.size(), memory.data() - (*buffer).offset};
      status = try_with(&part, from_dma_buf);
    }
  }
  check(status == 0 ? 0 : try_with(&range, 0), gpu != nullptr ? "register GPU memory" : "register memory");
  Owned<fid_mr> region{made};
  if (has_mode(FI_MR_ENDPOINT)) {
    check(fi_mr_bind(made, &endpoint_->fid, 0), "register memory");
    check(fi_mr_enable(made), "register memory");
  }
  return region;
}

/// Local ones need that too, since EFA opens them to peers whatever `access` says.
Port::Owned<fid_mr> Port::register_with_fresh_key(std::span<std::byte> memory, std::uint64_t access,
                                                  const GpuAllocation* gpu) {
  for (unsigned tries = 0; tries < most_tries_for_a_key; ++tries) {
    Owned<fid_mr> region = register_memory(memory, access, gpu);
    if (!stale_keys_.contains(fi_mr_key(region.get()))) return region;
    region.reset();
    occupy_stale_keys();
  }
  make_error(Errc::unreachable, name_, " keeps giving out keys that peers still hold").raise();
}

/// Takes those that the provider would give next until the port closes, so that each is in the way only once.
void Port::occupy_stale_keys() {
  if (!spare_page_) spare_page_ = Mapping::anonymous(system_page_size());
  while (true) {
    Owned<fid_mr> occupant = register_memory({spare_page_.data(), spare_page_.size()}, FI_REMOTE_READ, nullptr);
    if (!stale_keys_.contains(fi_mr_key(occupant.get()))) return;
    Registration& kept = registrations_[occupant.get()];
    kept.region = std::move(occupant);
  }
}

/// Finds it or makes it, under the lock. A failure is remembered too.
Port::Registration& Port::registration(const void* owner, std::span<std::byte> memory, std::uint64_t access,
                                       const GpuAllocation* gpu, RdmaMetrics& metrics) {
  Registration& known = registrations_[owner];
  if (known.region || known.failure) return known;
  known.failure = attempt([&] {
                    known.region = register_with_fresh_key(memory, access, gpu);
                    ++metrics.registrations;
                  }).failure();
  return known;
}

Result<void*> Port::describe(const RegionState& region, RdmaMetrics& metrics) {
  Ties& ties = Ties::of(region.attachments());
  const auto held = lock();
  if (!registrations_.contains(&ties)) ties.add(*this);
  const Registration& known = registration(&ties, {region.data(), region.size()},
                                           FI_WRITE | (region.is_writable() ? FI_READ : 0), region.gpu(), metrics);
  if (known.failure) return known.failure;
  return fi_mr_desc(known.region.get());
}

Result<void*> Port::describe(const void* owner, std::span<std::byte> memory, bool is_written, RdmaMetrics& metrics) {
  const auto held = lock();
  const Registration& known =
      registration(owner, memory, FI_SEND | FI_WRITE | (is_written ? FI_RECV | FI_READ : 0), nullptr, metrics);
  if (known.region) return fi_mr_desc(known.region.get());
  return registrations_.extract(owner).mapped().failure;
}

Result<Port::Loan> Port::lend(const KeyTable::Pin& pin, RdmaMetrics& metrics) {
  if (pin->mask != nullptr) return Error{Errc::access_denied, "a card cannot keep a peer to the pages of a grant"};
  Ties& ties = Ties::of(pin.attachments());
  const auto held = lock();
  if (!registrations_.contains(&ties)) ties.add(*this);
  const std::uint64_t access = (allows(pin->access, Access::read) ? FI_REMOTE_READ : 0) |
                               (allows(pin->access, Access::write) ? FI_REMOTE_WRITE : 0);
  Registration& known = registration(&ties, {pin->data, pin->size}, access, pin->gpu, metrics);
  if (known.failure) return known.failure;
  ++known.loans;
  return Loan{has_mode(FI_MR_VIRT_ADDR) ? reinterpret_cast<std::uintptr_t>(pin->data) : 0,
              fi_mr_key(known.region.get())};
}

void Port::take_back(const KeyTable::Pin& pin) noexcept {
  const auto held = lock();
  const auto found = registrations_.find(Ties::find(pin.attachments()));
  if (found == registrations_.end() || found->second.loans == 0) return;
  // In software it is closed while the peer is known not to use it.
  if (--found->second.loans == 0 && !is_card_) registrations_.erase(found);
}

void Port::forget(const void* owner) noexcept {
  if (forks_ != forks_so_far) return;
  const auto held = lock();
  const auto found = registrations_.find(owner);
  if (found == registrations_.end()) return;
  const auto is_remembered = [&] {
    return stale_keys_.size() < most_stale_keys &&
           attempt([&] { stale_keys_.insert(fi_mr_key(found->second.region.get())); });
  };
  if (found->second.loans != 0 && (!is_card_ || (has_mode(FI_MR_PROV_KEY) && !is_remembered()))) return close_locked();
  registrations_.erase(found);
}

}  // namespace weft::detail::fabric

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

std::optional<GpuAllocation> copy_of(const GpuAllocation* gpu) {
  return gpu != nullptr ? std::optional{*gpu} : std::nullopt;
}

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

Port::Port(const Device& device, TaskThreads& threads, std::shared_ptr<void> kept)
    : kept_(std::move(kept)),
      name_(device.name),
      info_(device.info),
      drives_card_(drives_cards(device.provider)),
      is_shm_(device.provider == "shm"),
      forks_(forks_so_far),
      threads_(threads) {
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
  attributes.format = FI_CQ_FORMAT_DATA;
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
  carries_marks_ = provider != "cxi" && info_->domain_attr->cq_data_size >= sizeof(std::uint32_t);
  const fi_tx_attr& limits = *info_->tx_attr;
  if (!drives_card_)
    most_joined_ = std::clamp<std::size_t>(std::min(limits.iov_limit, limits.rma_iov_limit), 1, Mark::max_pieces);
  // The others may only have queued what they were given. A longer message waits there for the one before it.
  if (is_shm_ && limits.inject_size >= kib) most_injected_ = limits.inject_size;
}

void Port::on_peer_attached() const noexcept {
  constexpr std::string_view scheme = "fi_shm://";
  if (std::string_view{address_.bytes.data()}.starts_with(scheme)) ::shm_unlink(&address_.bytes[scheme.size()]);
}

void Port::Lock::wait() noexcept {
  // Not only yields, which would starve a thread of lower priority on the same core.
  const auto pause_while = [](auto holds) {
    for (unsigned tries = 0; holds(); ++tries)
      tries < 64 ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds{20});
  };
  pause_while([&] { return waiters_ != 0; });
  ++waiters_;
  pause_while([&] { return is_held_.exchange(true); });
  --waiters_;
}

void Port::close() noexcept {
  if (forks_ != forks_so_far) {
    // They are the parent's.
    is_closed_ = is_quiet_ = true;
    const auto leave = [](auto&... owners) { (static_cast<void>(owners.release()), ...); };
    for (auto& [owner, known] : registrations_) leave(known.region);
    return leave(fabric_, events_, domain_, queue_, peers_, endpoint_);
  }
  if (is_closed()) return;
  Held held{lock_};
  close(held);
}

void Port::close(Held& held) noexcept {
  if (is_closed_.exchange(true)) return;
  const std::shared_ptr<Port> self = drives_card_ ? weak_from_this().lock() : nullptr;
  const auto on_thread = [self] {
    Held own{self->lock_};
    self->finish_closing(own);
  };
  if (!self || !attempt([&] { start_thread("weft-close", on_thread).detach(); })) return finish_closing(held);
  ring_event_fd(bell_.get());
}

/// Keys may end meanwhile, so it holds the lock only while peers can reach a registration that it has taken away.
void Port::finish_closing(Held& held) noexcept {
  // Memory that is bound to the endpoint has to go before it, and buffers of posted receives after it.
  if (has_mode(FI_MR_ENDPOINT)) registrations_.clear();
  Owned<fid_ep> endpoint = is_shm_ ? nullptr : std::move(endpoint_);  // See neighbours.hpp.
  if (drives_card_) held.unlock();
  endpoint.reset();
  if (drives_card_) held.lock();
  auto rest = std::exchange(registrations_, {});
  if (drives_card_) held.unlock();
  rest.clear();
  if (drives_card_) held.lock();
  is_quiet_ = true;
  ring_event_fd(bell_.get());
}

void Port::close_and_wait() noexcept {
  close();
  while (!is_quiet()) std::this_thread::sleep_for(std::chrono::microseconds{100});
}

// Requests.

void Port::introduce(Port& one, Port& other) {
  std::array held{Held{one.lock_}, Held{other.lock_}};
  if (one.known_peers_.contains(other.address_)) return;
  const std::array peers{one.add_peer(other.address_, held[0]), other.add_peer(one.address_, held[1])};
  fi_inject(one.endpoint_.get(), "", 0, peers[0]);
  fi_inject(other.endpoint_.get(), "", 0, peers[1]);
}

fi_addr_t Port::add_peer(const RawAddress& peer) {
  Held held{lock_};
  return add_peer(peer, held);
}

fi_addr_t Port::add_peer(const RawAddress& peer, Held& held) {
  if (const auto known = known_peers_.find(peer); known != known_peers_.end()) return known->second;
  if (known_peers_.size() >= most_addresses) close(held);
  fi_addr_t added = FI_ADDR_NOTAVAIL;
  const bool fits_format = info_->addr_format == FI_ADDR_STR || peer.size == address_.size;
  const bool is_added =
      !is_closed() && fits_format && fi_av_insert(peers_.get(), peer.bytes.data(), 1, &added, 0, nullptr) == 1;
  check(is_added ? 0 : -FI_EINVAL, "use the peer's address");
  return known_peers_[peer] = added;
}

int Port::post(std::span<Work* const> joined) noexcept {
  if (is_closed()) return FI_EAGAIN;
  const Held held{lock_};
  if (is_closed()) return FI_EAGAIN;
  Work& work = *joined.front();
  if (work.kind == Work::Kind::send || work.kind == Work::Kind::receive) {
    const fi_msg message{&work.local, &work.descriptor, 1, work.peer, &work, 0};
    return static_cast<int>(work.kind == Work::Kind::send ? -fi_sendmsg(endpoint_.get(), &message, FI_COMPLETION)
                                                          : -fi_recvmsg(endpoint_.get(), &message, FI_COMPLETION));
  }
  std::array<iovec, Mark::max_pieces> local;
  std::array<void*, Mark::max_pieces> descriptors;
  std::array<fi_rma_iov, Mark::max_pieces> remote;
  Mark mark = work.mark;
  mark.pieces = 0;
  for (const Work* piece : joined) {
    local[mark.pieces] = piece->local;
    descriptors[mark.pieces] = piece->descriptor;
    remote[mark.pieces++] = {piece->address, piece->local.iov_len, piece->key};
  }
  const fi_msg_rma access{local.data(),  descriptors.data(), joined.size(), work.peer,
                          remote.data(), joined.size(),      &work,         mark.client != 0 ? mark.data() : 0};
  if (work.kind == Work::Kind::read) return static_cast<int>(-fi_readmsg(endpoint_.get(), &access, FI_COMPLETION));
  // Nothing orders two requests, so whatever follows a write waits until its bytes are in memory.
  const std::uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | (mark.client != 0 ? FI_REMOTE_CQ_DATA : 0);
  return static_cast<int>(-fi_writemsg(endpoint_.get(), &access, flags));
}

bool Port::inject(Bytes message, fi_addr_t peer) noexcept {
  const Held held{lock_};
  return !is_closed() && fi_inject(endpoint_.get(), message.data(), message.size(), peer) == 0;
}

std::size_t Port::poll(std::span<Completion> out) noexcept {
  Held held{lock_};
  if (is_closed()) return 0;
  std::array<fi_cq_data_entry, 32> entries;
  const ssize_t count = fi_cq_read(queue_.get(), entries.data(), std::min(entries.size(), out.size()));
  if (count == -FI_EAGAIN) return 0;
  std::size_t filled = 0;
  const auto add = [&](const auto& entry, int error) {
    if ((entry.flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) == 0) {
      if (entry.op_context != nullptr) out[filled++] = {static_cast<Work*>(entry.op_context), entry.len, error};
    } else if ((entry.flags & FI_REMOTE_CQ_DATA) != 0 && error == 0) {
      out[filled++] = {nullptr, entry.data, 0};
    }
  };
  for (ssize_t index = 0; index < count; ++index) add(entries[static_cast<std::size_t>(index)], 0);
  if (count == -FI_EAVAIL) {
    WithRoom<fi_cq_err_entry> failure{};
    if (fi_cq_readerr(queue_.get(), &failure, 0) == 1) add(failure, failure.err != 0 ? std::abs(failure.err) : FI_EIO);
  } else if (count < 0 && count != -FI_EINTR) {
    close(held);
  }
  return filled;
}

bool Port::may_sleep() noexcept {
  const Held held{lock_};
  fid* queue = &queue_->fid;
  return is_closed() || fi_trywait(fabric_.get(), &queue, 1) != -FI_EAGAIN;
}

void Port::check_health() noexcept {
  Held held{lock_};
  std::uint32_t event = 0;
  fi_eq_entry entry{};
  if (!is_closed() && events_ && fi_eq_read(events_.get(), &event, &entry, sizeof entry, 0) == -FI_EAVAIL) close(held);
}

// Memory.

class Port::Registering final : public SlowTask {
 public:
  Registering(Port& port, const void* owner, const Pinning& what)
      : port_(port.shared_from_this()), owner_(owner), what_(what) {}

 private:
  void run() override {
    Held held{port_->lock_};
    Owned<fid_mr> region;
    Error failure =
        is_wanted() ? attempt([&] { region = port_->register_with_fresh_key(what_, &held); }).failure() : Error{};
    if (is_wanted()) port_->registrations_[owner_] = {std::move(region), std::move(failure)};
    ring_event_fd(port_->bell());
  }
  [[nodiscard]] bool is_wanted() const {
    const auto found = port_->registrations_.find(owner_);
    return !port_->is_closed() && found != port_->registrations_.end() && found->second.task == this;
  }

  const std::shared_ptr<Port> port_;
  const void* owner_;
  const Pinning what_;
};

std::uint64_t Port::draw_key() {
  if (has_mode(FI_MR_PROV_KEY)) return 0;
  if (random_keys_left_ == 0) fill_random(std::as_writable_bytes(std::span{random_keys_}));
  random_keys_left_ = (random_keys_left_ != 0 ? random_keys_left_ : random_keys_.size()) - 1;
  return random_keys_[random_keys_left_] >> (64 - 8 * std::clamp<std::size_t>(info_->domain_attr->mr_key_size, 1, 8));
}

/// The slow part, which needs no lock on a card: libfabric's control calls are safe beside any other. Null if the key
/// is taken.
Port::Owned<fid_mr> Port::pin_memory(const Pinning& what, std::uint64_t key) const {
  const auto& [memory, access, gpu] = what;
  const iovec range{memory.data(), memory.size()};
  WithRoom<fi_mr_attr> attributes{};
  attributes.iov_count = 1;
  attributes.access = access;
  attributes.requested_key = key;
  fid_mr* made = nullptr;
  const auto try_with = [&](const void* source, std::uint64_t flags) {
    attributes.mr_iov = static_cast<const iovec*>(source);
    return fi_mr_regattr(domain_.get(), &attributes, flags, &made);
  };
  int status = -FI_ENOSYS;
  if (gpu) {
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
  if (status != 0 && status != -FI_ENOKEY) status = try_with(&range, 0);
  if (status == -FI_ENOKEY) return nullptr;
  check(status, gpu ? "register GPU memory" : "register memory");
  return Owned<fid_mr>{made};
}

/// Under the lock, but for the slow part if `to_let_go` is set.
Port::Owned<fid_mr> Port::register_memory(const Pinning& what, Held* to_let_go) {
  Owned<fid_mr> region;
  for (unsigned tries = 0; !region; ++tries) {
    check(is_closed() ? -FI_ESHUTDOWN : tries == most_tries_for_a_key ? -FI_ENOKEY : 0, "register memory");
    const std::uint64_t key = draw_key();
    if (to_let_go != nullptr) to_let_go->unlock();
    const Result<void> pinned = attempt([&] { region = pin_memory(what, key); });
    if (to_let_go != nullptr) to_let_go->lock();
    if (!pinned) pinned.failure().raise();
  }
  if (has_mode(FI_MR_ENDPOINT)) {
    check(is_closed() ? -FI_ESHUTDOWN : fi_mr_bind(region.get(), &endpoint_->fid, 0), "register memory");
    check(fi_mr_enable(region.get()), "register memory");
  }
  return region;
}

/// Local ones need that too, since EFA opens them to peers whatever `access` says.
Port::Owned<fid_mr> Port::register_with_fresh_key(const Pinning& what, Held* to_let_go) {
  for (unsigned tries = 0; tries < most_tries_for_a_key; ++tries) {
    Owned<fid_mr> region = register_memory(what, to_let_go);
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
    Owned<fid_mr> occupant = register_memory({{spare_page_.data(), spare_page_.size()}, FI_REMOTE_READ, {}}, nullptr);
    if (!stale_keys_.contains(fi_mr_key(occupant.get()))) return;
    Registration& kept = registrations_[occupant.get()];
    kept.region = std::move(occupant);
  }
}

/// Finds it, makes it, or gives null and lets go of the lock while a thread makes it. A failure is remembered too.
Result<Port::Registration*> Port::registration(Attachments& attachments, const Pinning& what, Held& held,
                                               RdmaMetrics& metrics) {
  Ties& ties = Ties::of(attachments);
  held.lock();
  if (is_closed()) return Error{Errc::unreachable, "the endpoint has closed"};
  if (!registrations_.contains(&ties)) ties.add(*this);
  Registration& known = registrations_[&ties];
  if (!known.region && !known.failure && known.task == nullptr) {
    ++metrics.registrations;
    if (drives_card_ && is_slow_to_register(what.memory.size(), what.gpu.has_value())) {
      Ref<SlowTask> task{new Registering{*this, &ties, what}};
      known.task = task.get();
      held.unlock();
      threads_.add(std::move(task));
      return static_cast<Registration*>(nullptr);
    }
    known.failure = attempt([&] { known.region = register_with_fresh_key(what); }).failure();
  }
  if (known.failure) return known.failure;
  return known.region ? &known : nullptr;
}

Result<std::optional<void*>> Port::describe(const RegionState& region, RdmaMetrics& metrics) {
  Held held{lock_, std::defer_lock};
  const std::uint64_t access = FI_WRITE | (region.is_writable() ? FI_READ : 0);
  const Result<Registration*> known = registration(
      region.attachments(), {{region.data(), region.size()}, access, copy_of(region.gpu())}, held, metrics);
  if (!known) return known.failure();
  return *known != nullptr ? std::optional{fi_mr_desc((*known)->region.get())} : std::nullopt;
}

Result<void*> Port::describe(const void* owner, std::span<std::byte> memory, bool is_written, RdmaMetrics& metrics) {
  const Held held{lock_};
  return attempt([&] {
    Owned<fid_mr> region =
        register_with_fresh_key({memory, FI_SEND | FI_WRITE | (is_written ? FI_RECV | FI_READ : 0), {}});
    ++metrics.registrations;
    Registration& kept = registrations_[owner];
    kept.region = std::move(region);
    return fi_mr_desc(kept.region.get());
  });
}

Result<std::optional<Port::Loan>> Port::lend(const KeyTable::Pin& pin, RdmaMetrics& metrics) {
  if (pin->mask != nullptr) return Error{Errc::access_denied, "a card cannot keep a peer to the pages of a grant"};
  Held held{lock_, std::defer_lock};
  const std::uint64_t access = (allows(pin->access, Access::read) ? FI_REMOTE_READ : 0) |
                               (allows(pin->access, Access::write) ? FI_REMOTE_WRITE : 0);
  const Result<Registration*> known =
      registration(pin.attachments(), {{pin->data, pin->size}, access, copy_of(pin->gpu)}, held, metrics);
  if (!known) return known.failure();
  if (*known == nullptr) return std::optional<Loan>{};
  ++(*known)->loans;
  return std::optional{Loan{has_mode(FI_MR_VIRT_ADDR) ? reinterpret_cast<std::uintptr_t>(pin->data) : 0,
                            fi_mr_key((*known)->region.get())}};
}

void Port::take_back(const KeyTable::Pin& pin) noexcept {
  const Held held{lock_};
  const auto found = registrations_.find(Ties::find(pin.attachments()));
  if (found == registrations_.end() || found->second.loans == 0) return;
  // In software it is closed while the peer is known not to use it.
  if (--found->second.loans == 0 && !drives_card_) registrations_.erase(found);
}

void Port::forget(const void* owner) noexcept {
  if (forks_ != forks_so_far) return;
  Held held{lock_};
  const auto found = registrations_.find(owner);
  if (found == registrations_.end()) return;
  const bool is_lent = found->second.loans != 0;
  if (is_lent && !is_card_) {
    held.unlock();
    return close_and_wait();
  }
  const bool is_forgotten = is_lent && has_mode(FI_MR_PROV_KEY) &&
                            (stale_keys_.size() >= most_stale_keys ||
                             !attempt([&] { stale_keys_.insert(fi_mr_key(found->second.region.get())); }));
  // Unpinning takes long, and the worker need not wait for that unless the registration is bound to the endpoint.
  auto ended = registrations_.extract(found);
  if (!drives_card_ || has_mode(FI_MR_ENDPOINT)) ended = {};
  if (is_forgotten) close(held);
  held.unlock();
}

}  // namespace weft::detail::fabric

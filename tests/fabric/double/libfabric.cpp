// Stands in for libfabric.so.1, with the providers "efa" and "cxi" on two cards each, over Unix datagram sockets.
//
// It is as awkward as their manuals allow. It cuts requests into pieces and moves those in any order, only while it is
// polled. It reads a source as late as it can, says FI_EAGAIN at random, and never completes what a closed peer had
// taken. "efa" gives a key out again at once, and has nothing to sleep on. Like a card, it checks a key at each piece.
// "efa" opens every registration to peers, as before libfabric 2.5. "cxi" ignores descriptors unless it is told not to.
// A test can hold up large registrations, and the closing of an endpoint that has requests, as both providers may.
// A call that breaks one of the provider's modes aborts the process.
#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

using Name = std::uint64_t;
constexpr std::size_t piece_size = 32 * 1024;
constexpr int efa_modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
constexpr int cxi_modes = FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_HMEM;

std::atomic<unsigned> cut_cards{0};
std::atomic<unsigned> endpoints_opened{0};
std::atomic<std::uint64_t> gpu_bytes{0};
std::atomic<std::uint64_t> registrations{0};
std::atomic<std::uint64_t> pinned_requests{0};
std::atomic<unsigned> failing_cards{0};
enum Replies : unsigned { sent, withheld, failed };
std::atomic<unsigned> replies{sent};
std::atomic<bool> is_holding{false};
std::atomic<std::uint64_t> held_calls{0};
std::atomic<std::uint64_t> sends{0}, reads{0}, writes{0}, marked_writes{0};
std::array<std::atomic<std::uint64_t>, 2> gpu_registrations{};

void wait_while_held() {
  if (!is_holding) return;
  ++held_calls;
  while (is_holding) std::this_thread::sleep_for(std::chrono::milliseconds{1});
  --held_calls;
}

void demand(bool is_so, const char* rule) {
  if (is_so) return;
  static_cast<void>(std::fprintf(stderr, "libfabric's double: %s\n", rule));
  std::abort();
}

struct Description : fi_info {
  fi_tx_attr tx;
  fi_rx_attr rx;
  fi_ep_attr ep;
  fi_domain_attr domain;
  fi_fabric_attr fabric;
  fid_nic card;
  fi_bus_attr bus;
};

struct Memory : fid_mr {
  struct Domain* domain;
  std::byte* data;
  std::size_t size;
  std::uint64_t access;
  bool is_gpu;
  bool is_bound;
  bool is_enabled;

  [[nodiscard]] bool holds(const std::byte* first, std::size_t count) const {
    return is_enabled && first >= data && count <= size && static_cast<std::size_t>(first - data) <= size - count;
  }
};

struct Domain : fid_domain {
  int modes;
  unsigned card;
  bool heeds_descriptors;
  std::mutex mutex;  ///< Control calls may come from any thread, beside the others.
  std::map<std::uint64_t, Memory*> keys;
};

/// One call. libfabric is C, so a full heap makes it fail, and not throw.
template <class Call>
auto in_domain(Domain& domain, int when_full, Call call) -> decltype(call()) {
  const std::scoped_lock lock{domain.mutex};
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return when_full;
  }
}

struct Piece {
  enum Kind : std::uint32_t { send, write, read, reply };
  Kind kind;
  int error;
  Name from;
  std::uint64_t request;
  std::uint64_t at;  ///< In the request's local bytes.
  std::uint64_t size;
  std::uint64_t address;
  std::uint64_t key;
  std::uint64_t whole;  ///< Of a write with CQ data: its size. Otherwise 0.
  std::uint32_t data;
};
struct Datagram {
  Piece head;
  std::array<std::byte, piece_size> bytes;
};

struct Request {
  Piece::Kind kind;
  void* context;
  std::byte* data;
  std::size_t size;
  void* descriptor;
  std::uint64_t local_key;
  bool awaits_replies;
  std::size_t pieces;
  int error;
};

struct Peer {
  int socket = -1;
  std::vector<std::pair<Piece, std::vector<std::byte>>> outgoing;
};

struct Table : fid_av {
  std::vector<Name> names;
};

struct Queue : fid_cq {
  struct Endpoint* endpoint;
  int socket;
  std::deque<fi_cq_err_entry> entries;
};

std::pair<sockaddr_un, socklen_t> address_of(Name name) {
  sockaddr_un address{AF_UNIX, {}};
  const int size = std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "weft-libfabric-%lx", name);
  return {address, offsetof(sockaddr_un, sun_path) + 1 + static_cast<std::size_t>(size)};
}

int make_socket() { return ::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

struct Endpoint : fid_ep {
  Domain* domain;
  Table* table;
  Queue* queue;
  bool has_events;
  bool heeds_descriptors;
  Name name;
  std::uint64_t requests_made;
  std::map<std::uint64_t, Request> requests;
  std::deque<Request> receives;
  std::deque<std::vector<std::byte>> unexpected;
  std::map<Name, Peer> peers;
  std::map<std::pair<Name, std::uint64_t>, std::uint64_t> landed;  ///< The bytes so far of writes with CQ data.
  std::minstd_rand draws;  // NOLINT(bugprone-random-generator-seed, cert-msc32-c, cert-msc51-cpp): runs should repeat.

  [[nodiscard]] bool is_efa() const { return domain->modes == efa_modes; }
  [[nodiscard]] bool is_cut() const { return ((cut_cards | failing_cards) >> domain->card & 1U) != 0; }
  [[nodiscard]] bool is_failing() const { return (failing_cards >> domain->card & 1U) != 0; }
  bool is_alive(Name other) {
    Peer& peer = peers[other];
    if (peer.socket < 0) peer.socket = make_socket();
    const auto [address, size] = address_of(other);
    return ::connect(peer.socket, reinterpret_cast<const sockaddr*>(&address), size) == 0;
  }

  Request request_for(Piece::Kind kind, const iovec& local, void* descriptor, void* context,
                      std::uint64_t access) const {
    auto* data = static_cast<std::byte*>(local.iov_base);
    const auto* memory = static_cast<const Memory*>(descriptor);
    demand(memory != nullptr || !is_efa(), "FI_MR_LOCAL: a buffer has no descriptor");
    demand(memory == nullptr || (memory->holds(data, local.iov_len) && (memory->access & access) != 0),
           "a descriptor does not cover its buffer");
    if (memory != nullptr && memory->is_gpu) gpu_bytes += local.iov_len;
    if (kind != Piece::send && (memory == nullptr || !heeds_descriptors)) ++pinned_requests;
    if (is_efa()) std::memset(context, 0xa5, sizeof(fi_context2));
    return {kind, context, data, local.iov_len, descriptor, memory != nullptr ? memory->key : 0, false, 0, 0};
  }
  [[nodiscard]] std::byte* bytes_of(const Request& request) const {
    const auto found = domain->keys.find(request.local_key);
    demand(request.descriptor == nullptr || (found != domain->keys.end() && found->second == request.descriptor),
           "a registration was closed under a request");
    return request.data;
  }

  ssize_t start(Request request, fi_addr_t to, const fi_rma_iov& remote, const std::uint64_t* data = nullptr) {
    const Name target = table->names.at(to);
    if (draws() % 8 == 0 || peers[target].outgoing.size() > 64) return -FI_EAGAIN;
    const std::uint64_t number = ++requests_made;
    auto& outgoing = peers[target].outgoing;
    outgoing.reserve(outgoing.size() + request.size / piece_size + 1);
    Request& kept = requests[number];
    for (std::size_t at = 0; at < request.size; at += piece_size, ++request.pieces) {
      const Piece piece{request.kind,
                        0,
                        name,
                        number,
                        at,
                        std::min(piece_size, request.size - at),
                        remote.addr + at,
                        remote.key,
                        data != nullptr ? request.size : 0,
                        data != nullptr ? static_cast<std::uint32_t>(*data) : 0};
      outgoing.push_back({piece, {}});
    }
    ++(request.kind == Piece::send   ? sends
       : request.kind == Piece::read ? reads
       : data != nullptr             ? marked_writes
                                     : writes);
    demand(request.pieces != 0 && (request.kind != Piece::send || request.pieces == 1), "a request has a bad size");
    kept = request;
    try {
      if (draws() % 2 == 0) transmit();
    } catch (const std::bad_alloc&) {  // It has been taken.
    }
    return 0;
  }

  void complete(const Request& request, std::size_t size) const {
    fi_cq_err_entry& entry = queue->entries.emplace_back();
    entry.op_context = request.context;
    entry.len = size;
    entry.err = request.error;
  }
  void end_piece(std::uint64_t number, int error) {
    Request& request = requests.at(number);
    if (error != 0) request.error = error;
    if (request.pieces == 1) complete(request, 0);
    if (--request.pieces == 0) requests.erase(number);
  }

  void transmit() {
    for (auto& [target, peer] : peers) {
      if (peer.outgoing.empty() && draws() % 16 == 0) ::close(std::exchange(peer.socket, -1));
      const bool is_there = !peer.outgoing.empty() && !is_failing() && is_alive(target);
      for (unsigned count = 1 + draws() % 16; count != 0 && !peer.outgoing.empty(); --count) {
        std::swap(peer.outgoing[draws() % peer.outgoing.size()], peer.outgoing.back());
        auto& [piece, reply] = peer.outgoing.back();
        if (piece.kind == Piece::reply && replies == withheld) continue;
        if (piece.kind == Piece::reply && replies == failed) piece.error = FI_EIO;
        std::array<iovec, 2> parts{{{&piece, sizeof piece}, {reply.data(), reply.size()}}};
        if (piece.kind == Piece::send || piece.kind == Piece::write)
          parts[1] = {bytes_of(requests.at(piece.request)) + piece.at, piece.size};
        if (is_there && !is_cut() && ::writev(peer.socket, parts.data(), parts.size()) < 0) break;
        if (piece.kind != Piece::reply && (!is_there || !requests.at(piece.request).awaits_replies))
          end_piece(piece.request, is_there ? 0 : FI_EHOSTUNREACH);
        peer.outgoing.pop_back();
      }
    }
  }

  void serve(const Datagram& datagram) {
    Piece piece = datagram.head;
    // What a card has sent does not linger in the network until after its endpoint has closed.
    if (!is_alive(piece.from)) return;
    const bool is_write = piece.kind == Piece::write;
    const auto found = domain->keys.find(piece.key);
    const Memory* memory = found != domain->keys.end() ? found->second : nullptr;
    const auto base = memory == nullptr || is_efa() ? 0 : reinterpret_cast<std::uintptr_t>(memory->data);
    auto* data = reinterpret_cast<std::byte*>(base + piece.address);
    std::vector<std::byte> reply;
    if (memory == nullptr || !memory->holds(data, piece.size) ||
        (!is_efa() && (memory->access & (is_write ? FI_REMOTE_WRITE : FI_REMOTE_READ)) == 0)) {
      piece.error = FI_EACCES;
    } else {
      if (memory->is_gpu) gpu_bytes += piece.size;
      is_write ? void(std::memcpy(data, datagram.bytes.data(), piece.size)) : reply.assign(data, data + piece.size);
      const std::pair request{piece.from, piece.request};
      if (piece.whole != 0) landed[request] += piece.size;
      if (piece.whole != 0 && landed[request] == piece.whole) {
        landed.erase(request);
        fi_cq_err_entry& entry = queue->entries.emplace_back();
        entry.flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
        entry.data = piece.data;
      }
    }
    piece.kind = Piece::reply;
    peers[piece.from].outgoing.emplace_back(piece, std::move(reply));
  }

  void progress() {
    Datagram datagram;
    while (::recv(queue->socket, &datagram, sizeof datagram, 0) > 0) {
      const Piece& piece = datagram.head;
      if (is_cut()) continue;
      if (piece.kind == Piece::send) {
        unexpected.emplace_back(datagram.bytes.data(), datagram.bytes.data() + piece.size);
      } else if (piece.kind != Piece::reply) {
        serve(datagram);
      } else if (const auto found = requests.find(piece.request);
                 found != requests.end() && found->second.awaits_replies) {
        if (found->second.kind == Piece::read && piece.error == 0)
          std::memcpy(bytes_of(found->second) + piece.at, datagram.bytes.data(), piece.size);
        end_piece(piece.request, piece.error);
      }
    }
    for (; !unexpected.empty() && !receives.empty(); unexpected.pop_front(), receives.pop_front()) {
      demand(unexpected.front().size() <= receives.front().size, "a message is longer than its receive");
      std::memcpy(bytes_of(receives.front()), unexpected.front().data(), unexpected.front().size());
      complete(receives.front(), unexpected.front().size());
    }
    transmit();
  }
};

/// An object whose `close` deletes it, after `on_close` if it has one.
template <class Object>
Object* make() {
  static fi_ops operations = [] {
    fi_ops made{};
    made.close = [](fid* self) {
      auto* object = reinterpret_cast<Object*>(self);
      if constexpr (requires { on_close(*object); }) on_close(*object);
      delete object;
      return 0;
    };
    if constexpr (requires(Object& object) { on_bind(object, nullptr); })
      made.bind = [](fid* self, fid* other, std::uint64_t) { return on_bind(*reinterpret_cast<Object*>(self), other); };
    if constexpr (requires(Object& object) { on_control(object, nullptr); })
      made.control = [](fid* self, int, void* value) { return on_control(*reinterpret_cast<Object*>(self), value); };
    if constexpr (requires(Object& object) { on_extension(object, "", nullptr); }) {
      made.ops_open = [](fid* self, const char* name, std::uint64_t, void** out, void*) {
        return on_extension(*reinterpret_cast<Object*>(self), name, out);
      };
    }
    return made;
  }();
  auto* object = new Object{};
  object->fid.ops = &operations;
  return object;
}

void on_close(Memory& memory) {
  const std::scoped_lock lock{memory.domain->mutex};
  memory.domain->keys.erase(memory.key);
}
void on_close(Queue& queue) {
  demand(queue.endpoint == nullptr, "a queue was closed before its endpoint");
  ::close(queue.socket);
}
void on_close(Domain& domain) { demand(domain.keys.empty(), "a domain was closed before its registrations"); }
void on_close(Endpoint& endpoint) {
  if (!endpoint.requests.empty()) wait_while_held();
  const std::scoped_lock lock{endpoint.domain->mutex};
  demand(endpoint.is_efa() ||
             std::ranges::none_of(endpoint.domain->keys, [](const auto& each) { return each.second->is_bound; }),
         "FI_MR_ENDPOINT: a registration outlives its endpoint");
  // All of these are the provider's until now.
  for (const Request& receive : endpoint.receives) *receive.data = {};
  for (const auto& [number, request] : endpoint.requests) {
    std::memset(request.context, 0, sizeof(fi_context2));
  }
  for (const auto& [name, peer] : endpoint.peers) ::close(peer.socket);
  if (endpoint.queue == nullptr) return;
  endpoint.queue->endpoint = nullptr;
  const int unbound = make_socket();  // Takes the number over, which stays the queue's.
  ::dup3(unbound, endpoint.queue->socket, O_CLOEXEC);
  ::close(unbound);
}

int on_bind(Memory& memory, fid* /*endpoint*/) {
  memory.is_bound = true;
  return 0;
}
int on_bind(Endpoint& endpoint, fid* other) {
  if (other->fclass == FI_CLASS_AV) endpoint.table = reinterpret_cast<Table*>(other);
  if (other->fclass == FI_CLASS_EQ) endpoint.has_events = true;
  if (other->fclass == FI_CLASS_CQ) (endpoint.queue = reinterpret_cast<Queue*>(other))->endpoint = &endpoint;
  return 0;
}

int on_control(Memory& memory, void* /*value*/) {
  demand(memory.is_bound, "FI_MR_ENDPOINT: a registration was enabled before it was bound");
  memory.is_enabled = true;
  return 0;
}
int on_control(Queue& queue, void* descriptor) {
  *static_cast<int*>(descriptor) = queue.socket;
  return 0;
}
int on_control(Endpoint& endpoint, void* /*value*/) {
  demand(endpoint.has_events || !endpoint.is_efa(), "efa aborts where it has no event queue");
  const auto [address, size] = address_of(endpoint.name);
  return ::bind(endpoint.queue->socket, reinterpret_cast<const sockaddr*>(&address), size) == 0 ? 0 : -errno;
}

int on_extension(Domain& domain, const char* name, void** out) {
  if (domain.modes != cxi_modes || std::strcmp(name, "dom_ops_v3") != 0) return -FI_EINVAL;
  static std::array<int (*)(fid*, bool), 3> calls{nullptr, nullptr, [](fid* self, bool is_on) {
                                                    reinterpret_cast<Domain*>(self)->heeds_descriptors = is_on;
                                                    return 0;
                                                  }};
  *out = &calls;
  return 0;
}

/// A table of functions that lasts, of which `fill` sets those that Weft calls.
template <class Operations, class Fill>
Operations* table_of(Fill fill) {
  static Operations operations = [&] {
    Operations made{};
    made.size = sizeof made;
    fill(made);
    return made;
  }();
  return &operations;
}

int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** out, void* /*context*/) {
  auto* endpoint = make<Endpoint>();
  *out = endpoint;
  endpoint->domain = static_cast<Domain*>(domain);
  endpoint->heeds_descriptors = endpoint->is_efa() || endpoint->domain->heeds_descriptors;
  endpoint->name = Name{std::random_device{}()} << 32U | std::random_device{}();
  endpoint->draws.seed(++endpoints_opened);
  endpoint->ops = table_of<fi_ops_ep>([](auto& made) {
    made.setopt = [](fid*, int, int, const void*, std::size_t) { return 0; };
    made.getopt = [](fid*, int, int, void* is_emulated, std::size_t*) {
      *static_cast<bool*>(is_emulated) = false;
      return 0;
    };
  });
  endpoint->cm = table_of<fi_ops_cm>([](auto& made) {
    made.getname = [](fid* self, void* name, std::size_t* size) {
      std::memcpy(name, &reinterpret_cast<Endpoint*>(self)->name, *size = sizeof(Name));
      return 0;
    };
  });
  endpoint->msg = table_of<fi_ops_msg>([](auto& made) {
    made.sendmsg = [](fid_ep* ep, const fi_msg* call, std::uint64_t) {
      auto& self = *static_cast<Endpoint*>(ep);
      return in_domain(*self.domain, -FI_EAGAIN, [&] {
        return self.start(self.request_for(Piece::send, *call->msg_iov, *call->desc, call->context, FI_SEND),
                          call->addr, {});
      });
    };
    made.recvmsg = [](fid_ep* ep, const fi_msg* call, std::uint64_t) -> ssize_t {
      auto& self = *static_cast<Endpoint*>(ep);
      if (self.draws() % 16 == 0) return -FI_EAGAIN;
      return in_domain(*self.domain, -FI_EAGAIN, [&] {
        self.receives.push_back(self.request_for(Piece::send, *call->msg_iov, *call->desc, call->context, FI_RECV));
        return 0;
      });
    };
  });
  endpoint->rma = table_of<fi_ops_rma>([](auto& made) {
    made.writemsg = [](fid_ep* ep, const fi_msg_rma* call, std::uint64_t flags) {
      auto& self = *static_cast<Endpoint*>(ep);
      Request request = self.request_for(Piece::write, *call->msg_iov, *call->desc, call->context, FI_WRITE);
      request.awaits_replies = (flags & FI_DELIVERY_COMPLETE) != 0;
      const std::uint64_t* data = (flags & FI_REMOTE_CQ_DATA) != 0 ? &call->data : nullptr;
      demand(data == nullptr || self.is_efa(), "cxi has no remote CQ data for writes");
      demand(call->iov_count == 1 && call->rma_iov_count == 1, "a write has several pieces");
      return in_domain(*self.domain, -FI_EAGAIN, [&] { return self.start(request, call->addr, *call->rma_iov, data); });
    };
    made.readmsg = [](fid_ep* ep, const fi_msg_rma* call, std::uint64_t) {
      auto& self = *static_cast<Endpoint*>(ep);
      Request request = self.request_for(Piece::read, *call->msg_iov, *call->desc, call->context, FI_READ);
      request.awaits_replies = true;
      return in_domain(*self.domain, -FI_EAGAIN, [&] { return self.start(request, call->addr, *call->rma_iov); });
    };
  });
  return 0;
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** out, void* /*context*/) {
  if (attributes->wait_obj != FI_WAIT_NONE && static_cast<Domain*>(domain)->modes == efa_modes) return -FI_ENOSYS;
  demand(attributes->format == FI_CQ_FORMAT_DATA, "only FI_CQ_FORMAT_DATA is simulated");
  auto* queue = make<Queue>();
  *out = queue;
  queue->fid.fclass = FI_CLASS_CQ;
  queue->socket = make_socket();
  queue->ops = table_of<fi_ops_cq>([](auto& made) {
    made.read = [](fid_cq* cq, void* entries, std::size_t most) -> ssize_t {
      auto& self = *static_cast<Queue*>(cq);
      in_domain(*self.endpoint->domain, 0, [&] {
        self.endpoint->progress();
        return 0;
      });
      std::size_t count = 0;
      for (; count < most && !self.entries.empty() && self.entries.front().err == 0; self.entries.pop_front()) {
        const fi_cq_err_entry& entry = self.entries.front();
        static_cast<fi_cq_data_entry*>(entries)[count++] = {entry.op_context, entry.flags, entry.len, nullptr,
                                                            entry.data};
      }
      return count != 0 ? static_cast<ssize_t>(count) : self.entries.empty() ? -FI_EAGAIN : -FI_EAVAIL;
    };
    made.readerr = [](fid_cq* cq, fi_cq_err_entry* entry, std::uint64_t) -> ssize_t {
      *entry = static_cast<Queue*>(cq)->entries.front();
      static_cast<Queue*>(cq)->entries.pop_front();
      return 1;
    };
  });
  return 0;
}

int open_table(fid_domain* /*domain*/, fi_av_attr* /*attributes*/, fid_av** out, void* /*context*/) {
  *out = make<Table>();
  (*out)->fid.fclass = FI_CLASS_AV;
  (*out)->ops = table_of<fi_ops_av>([](auto& made) {
    made.insert = [](fid_av* av, const void* name, std::size_t, fi_addr_t* index, std::uint64_t, void*) {
      std::vector<Name>& names = static_cast<Table*>(av)->names;
      *index = names.size();
      std::memcpy(&names.emplace_back(), name, sizeof(Name));
      return 1;
    };
  });
  return 0;
}

int add_memory(Domain& domain, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** out) {
  std::uint64_t key = domain.modes == efa_modes ? 0 : attributes->requested_key;
  while (domain.modes == efa_modes && domain.keys.contains(key)) ++key;
  if (key > UINT32_MAX) return -FI_EKEYREJECTED;
  if (domain.keys.contains(key)) return -FI_ENOKEY;
  iovec range = *attributes->mr_iov;
  if (flags != 0) {
    struct DmaBuf {
      int file;
      std::uint64_t offset;
      std::size_t size;
      std::byte* base;
    };
    const auto& buffer = *reinterpret_cast<const DmaBuf*>(attributes->mr_iov);
    demand(flags == std::uint64_t{1} << 40U && ::fcntl(buffer.file, F_GETFD) >= 0, "a dma-buf is not open");
    range = {buffer.base + buffer.offset, buffer.size};
  }
  ++registrations;
  auto* memory = make<Memory>();
  *out = domain.keys[key] = memory;
  memory->mem_desc = memory;
  memory->key = key;
  memory->domain = &domain;
  memory->data = static_cast<std::byte*>(range.iov_base);
  memory->size = range.iov_len;
  memory->access = attributes->access;
  memory->is_gpu = attributes->iface == FI_HMEM_CUDA;
  memory->is_enabled = (domain.modes & FI_MR_ENDPOINT) == 0;
  if (memory->is_gpu) ++gpu_registrations.at(domain.card);
  return 0;
}

int register_memory(fid* owner, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** out) {
  auto& domain = *reinterpret_cast<Domain*>(owner);
  if (attributes->iface == FI_HMEM_CUDA || attributes->mr_iov->iov_len >= std::size_t{4} << 20U) wait_while_held();
  return in_domain(domain, -FI_ENOMEM, [&] { return add_memory(domain, attributes, flags, out); });
}

int open_domain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** out, void* /*context*/) {
  auto* domain = make<Domain>();
  *out = domain;
  domain->modes = info->domain_attr->mr_mode;
  domain->card = static_cast<unsigned>(info->domain_attr->name[3] - '0');
  domain->ops = table_of<fi_ops_domain>([](auto& made) {
    made.av_open = open_table;
    made.cq_open = open_queue;
    made.endpoint = open_endpoint;
  });
  domain->mr = table_of<fi_ops_mr>([](auto& made) { made.regattr = register_memory; });
  return 0;
}

}  // namespace

extern "C" {

// For tests.
/// The cards whose bits are set lose all that they send and receive in this process.
void simulated_libfabric_cut(unsigned cards) { cut_cards = cards; }
/// These also fail each request that they start.
void simulated_libfabric_fail(unsigned cards) { failing_cards = cards; }
/// Writes and reads take effect, and their answers are sent (0), withheld (1), or turned into errors (2).
void simulated_libfabric_replies(unsigned how) { replies = how; }
void simulated_libfabric_hold(unsigned is_on) { is_holding = is_on != 0; }
std::uint64_t simulated_libfabric_held_calls() { return held_calls; }
std::uint64_t simulated_libfabric_sends() { return sends; }
std::uint64_t simulated_libfabric_reads() { return reads; }
std::uint64_t simulated_libfabric_writes() { return writes; }
std::uint64_t simulated_libfabric_marked_writes() { return marked_writes; }
std::uint64_t simulated_libfabric_gpu_registrations_0() { return gpu_registrations[0]; }
std::uint64_t simulated_libfabric_gpu_registrations_1() { return gpu_registrations[1]; }
std::uint64_t simulated_libfabric_endpoints() { return endpoints_opened; }
std::uint64_t simulated_libfabric_gpu_bytes() { return gpu_bytes; }
std::uint64_t simulated_libfabric_registrations() { return registrations; }
/// Writes and reads whose buffers the provider had to register by itself.
std::uint64_t simulated_libfabric_pinned_requests() { return pinned_requests; }

std::uint32_t fi_version() { return FI_VERSION(2, 0); }
const char* fi_strerror(int number) {
  return ::strerrordesc_np(number) != nullptr ? ::strerrordesc_np(number) : "failed";
}

fi_info* fi_dupinfo(const fi_info* info) {
  auto* copy = info != nullptr ? new Description{*static_cast<const Description*>(info)} : new Description{};
  copy->next = nullptr;
  copy->tx_attr = &copy->tx;
  copy->rx_attr = &copy->rx;
  copy->ep_attr = &copy->ep;
  copy->domain_attr = &copy->domain;
  copy->fabric_attr = &copy->fabric;
  copy->nic = &copy->card;
  copy->card.bus_attr = &copy->bus;
  for (char** text : {&copy->domain.name, &copy->fabric.name, &copy->fabric.prov_name})
    *text = *text != nullptr ? ::strdup(*text) : nullptr;
  return copy;
}

void fi_freeinfo(fi_info* info) {
  while (info != nullptr) {
    for (char* text : {info->domain_attr->name, info->fabric_attr->name, info->fabric_attr->prov_name}) std::free(text);
    delete static_cast<Description*>(std::exchange(info, info->next));
  }
}

int fi_getinfo(std::uint32_t /*version*/, const char* /*node*/, const char* /*service*/, std::uint64_t /*flags*/,
               const fi_info* hints, fi_info** info) {
  if (hints == nullptr) {  // The first call, at which libfabric reads its settings.
    demand(std::getenv("FI_MR_CACHE_MONITOR") != nullptr,
           "libfabric would hook malloc");  // NOLINT(concurrency-mt-unsafe)
    return -FI_ENODATA;
  }
  const std::string provider = hints->fabric_attr->prov_name;
  const int modes = provider == "efa" ? efa_modes : cxi_modes;
  if ((provider != "efa" && provider != "cxi") || (modes & ~hints->domain_attr->mr_mode) != 0 ||
      (provider == "efa" && (hints->mode & FI_CONTEXT2) == 0) ||
      hints->domain_attr->data_progress != FI_PROGRESS_MANUAL)
    return -FI_ENODATA;
  for (const char* card : {"0", "1"}) {
    *info = fi_dupinfo(hints);
    (*info)->domain_attr->name = ::strdup((provider + card + (provider == "efa" ? "-rdm" : "")).c_str());
    (*info)->fabric_attr->name = ::strdup(provider.c_str());
    (*info)->domain_attr->mr_mode = modes;
    (*info)->domain_attr->mr_key_size = 4;
    (*info)->ep_attr->max_msg_size = 300'000;
    (*info)->domain_attr->cq_data_size = 4;
    (*info)->nic->bus_attr->bus_type = FI_BUS_PCI;
    (*info)->nic->bus_attr->attr.pci = {0xfab, static_cast<std::uint8_t>(*card - '0'), 0, 0};
    info = &(*info)->next;
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** fabric, void* /*context*/) {
  *fabric = make<fid_fabric>();
  (*fabric)->ops = table_of<fi_ops_fabric>([](auto& made) {
    made.domain = open_domain;
    made.eq_open = [](fid_fabric*, fi_eq_attr*, fid_eq** out, void*) {
      *out = make<fid_eq>();
      (*out)->fid.fclass = FI_CLASS_EQ;
      (*out)->ops = table_of<fi_ops_eq>([](auto& calls) {
        calls.read = [](fid_eq*, std::uint32_t*, void*, std::size_t, std::uint64_t) -> ssize_t { return -FI_EAGAIN; };
      });
      return 0;
    };
    made.trywait = [](fid_fabric*, fid** queues, int) {
      const Queue& queue = *reinterpret_cast<Queue*>(*queues);
      bool has_work = !queue.entries.empty() || !queue.endpoint->unexpected.empty();
      for (auto& [name, peer] : queue.endpoint->peers) {
        has_work |= !peer.outgoing.empty();
        if (peer.outgoing.empty()) ::close(std::exchange(peer.socket, -1));
      }
      return has_work ? -FI_EAGAIN : 0;
    };
  });
  return 0;
}

}  // extern "C"

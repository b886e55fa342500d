// Listing, opening and describing devices, their events, and the controls for tests.
#include <arpa/inet.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>

#include "library/device.hpp"

namespace weft::simulated_verbs {
namespace {

std::atomic<CallCount*> call_counts{nullptr};

std::array<ibv_device, max_cards> devices = [] {
  std::array<ibv_device, max_cards> all{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  for (unsigned number = 0; ibv_device& device : all) {
    device.node_type = IBV_NODE_CA;
    device.transport_type = IBV_TRANSPORT_IB;
    std::snprintf(device.name, sizeof device.name, "sim%u", number);
    std::snprintf(device.ibdev_path, sizeof device.ibdev_path, "/sys/class/infiniband/sim%u", number++);
  }
  return all;
}();

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* /*input*/, ibv_device_attr_ex* attributes,
                    std::size_t size) {
  std::memset(attributes, 0, size);
  attributes->odp_caps.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
  attributes->odp_caps.per_transport_caps.rc_odp_caps =
      IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
  return ibv_query_device(context, &attributes->orig_attr);
}

int query_port(ibv_context* context, std::uint8_t number, ibv_port_attr* port, std::size_t size) {
  COUNT_CALL("ibv_query_port");
  if (!Device::of(context).has_port(number)) return EINVAL;
  const Card card = Device::of(context).card(number);
  std::memset(port, 0, size);
  port->state = card.is_up && !card.has_failed ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  port->max_mtu = IBV_MTU_4096;
  port->active_mtu = static_cast<ibv_mtu>(std::countr_zero(card.mtu / 128));
  port->gid_tbl_len = static_cast<int>(gid_count(card));
  port->max_msg_sz = 1U << 30U;
  port->pkey_tbl_len = static_cast<std::uint16_t>(card.pkeys.size());
  port->lid = card.is_ethernet ? 0 : card.lid;
  port->link_layer = card.is_ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  port->flags = card.is_ethernet ? IBV_QPF_GRH_REQUIRED : 0;
  return 0;
}

std::uint64_t count_of(const char* name) {
  std::uint64_t sum = 0;
  for (const CallCount* each = call_counts; each != nullptr; each = each->next)
    sum += std::strcmp(each->name, name) == 0 ? each->count.load() : 0;
  return sum;
}

bool is_about_a_pair(ibv_event_type type) {
  return type == IBV_EVENT_QP_LAST_WQE_REACHED || type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_REQ_ERR;
}

}  // namespace

CallCount::CallCount(const char* call) : name(call), next(call_counts) {
  while (!call_counts.compare_exchange_weak(next, this)) {
  }
}

Line::Line() : socket_(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
  // If it fails, so does every order.
  while (::connect(socket_, reinterpret_cast<const sockaddr*>(&fabric_address), sizeof fabric_address) != 0 &&
         errno == EINTR) {
  }
}

Line::~Line() {
  ::shutdown(socket_, SHUT_RDWR);  // A forked child may hold it too.
  ::close(socket_);
}

Answer Line::ask(Order order, int file, std::span<const std::byte> rest, std::span<std::byte> more) {
  const std::scoped_lock lock{mutex_};
  Answer answer;
  const bool is_answered = Packet{order, rest.data(), rest.size()}.send(socket_, file) &&
                           Packet{answer, more.data(), more.size()}.receive(socket_, file) >= 0;
  return is_answered ? answer : Answer{socket_ < 0 ? EMFILE : EIO};
}

extern "C" {

extern const Controls simulated_verbs_controls{
    .get = [] { return Line{}.get<Fabric>(order::GetFabric{}); },
    .set = [](const Fabric& fabric) { Line{}.ask(order::SetFabric{}, -1, std::as_bytes(std::span{&fabric, 1})); },
    .reset = [] { Line{}.ask(order::Reset{}); },
    .usage = [] { return Line{}.get<Usage>(order::GetUsage{}); },
    .calls = count_of,
    .flush_gpu_writes = [] { Line{}.ask(order::FlushGpuWrites{}); }};

ibv_device** ibv_get_device_list(int* count) {
  COUNT_CALL(__func__);
  Fabric fabric;
  if (const int error = Line{}.ask(order::GetFabric{}, -1, {}, std::as_writable_bytes(std::span{&fabric, 1})).error)
    return refuse(error);
  auto* list = new ibv_device*[fabric.card_count + 1]();
  int listed = 0;
  for (unsigned number = 0; number < fabric.card_count; number += fabric.ports_of(number))
    list[listed++] = &devices[number];
  if (count != nullptr) *count = listed;
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }
const char* ibv_get_device_name(ibv_device* device) { return device->name; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
int ibv_fork_init() { return 0; }

ibv_context* ibv_open_device(ibv_device* device) {
  COUNT_CALL(__func__);
  auto* opened = new Device{};
  opened->number = static_cast<unsigned>(device - devices.data());
  opened->sz = sizeof(verbs_context);
  opened->query_port = query_port;
  opened->query_device_ex = query_device_ex;
  ibv_context& context = opened->context;
  context.device = device;
  context.num_comp_vectors = 1;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  context.async_fd = ::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  add_queue_calls(*opened);
  add_posting_calls(*opened);
  add_key_calls(*opened);
  const int error =
      context.async_fd < 0 ? errno : opened->line.ask(order::Open{opened->number}, context.async_fd).error;
  if (error == 0) return &context;
  ibv_close_device(&context);
  return refuse(error);
}

int ibv_close_device(ibv_context* context) {
  ::close(context->async_fd);
  delete &Device::of(context);
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* limits) {
  COUNT_CALL(__func__);
  *limits = {};
  limits->vendor_id = 0x02c9;
  limits->max_mr_size = UINT64_MAX;
  limits->max_qp = limits->max_cq = limits->max_mr = limits->max_mw = limits->max_pd = limits->max_srq = 1 << 17;
  limits->max_qp_wr = limits->max_srq_wr = 32767;
  limits->max_cqe = (1 << 22) - 1;
  limits->max_sge = limits->max_sge_rd = limits->max_srq_sge = max_pieces;
  limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = max_reads;
  limits->device_cap_flags = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  limits->atomic_cap = Device::of(context).card().has_atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  limits->max_pkeys = Card{}.pkeys.size();
  limits->phys_port_cnt = Device::of(context).has_port(2) ? 2 : 1;
  return 0;
}

int(ibv_query_port)(ibv_context* context, std::uint8_t number, _compat_ibv_port_attr* port) {
  ibv_port_attr whole{};
  const int error = query_port(context, number, &whole, sizeof whole);
  std::memcpy(port, &whole, offsetof(ibv_port_attr, flags));
  return error;
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t room, std::uint32_t /*flags*/,
                             std::size_t /*entry_size*/) {
  COUNT_CALL("ibv_query_gid_table");
  Device& device = Device::of(context);
  const Fabric fabric = device.fabric();
  std::size_t count = 0;
  for (unsigned port = 1; port <= fabric.ports_of(device.number); ++port) {
    const unsigned number = device.number + port - 1;
    const Card& card = fabric.cards[number];
    if (room < count + gid_count(card)) return -EINVAL;
    for (unsigned index = 0; index < gid_count(card); ++index) {
      const ibv_gid_type roce = index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
      entries[count++] = {gid_of(card, number, index), index, port, card.is_ethernet ? roce : IBV_GID_TYPE_IB, 0};
    }
  }
  return static_cast<ssize_t>(count);
}

int ibv_query_pkey(ibv_context* context, std::uint8_t port, int index, __be16* pkey) {
  COUNT_CALL(__func__);
  if (!Device::of(context).has_port(port)) return -1;
  const Card card = Device::of(context).card(port);
  if (static_cast<std::size_t>(index) >= card.pkeys.size()) return -1;
  *pkey = htons(card.pkeys[static_cast<std::size_t>(index)]);
  return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  Device& device = Device::of(context);
  for (eventfd_t one = 0; ::eventfd_read(context->async_fd, &one) == 0;) {
    const std::scoped_lock lock{device.pairs_mutex};
    const Answer answer = device.line.ask(order::TakeEvent{});
    const auto pair = device.pairs.find(answer.handle);
    if (answer.error != 0 || (answer.handle != 0 && pair == device.pairs.end())) continue;  // Its pair is gone.
    event->event_type = static_cast<ibv_event_type>(answer.value);
    event->element.port_num = 1;
    if (answer.handle != 0) {
      ++pair->second->unacknowledged_events;
      event->element.qp = &pair->second->qp_base;
    }
    return 0;
  }
  return -1;
}

void ibv_ack_async_event(ibv_async_event* event) {
  if (is_about_a_pair(event->event_type)) --Pair::of(event->element.qp).unacknowledged_events;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  COUNT_CALL(__func__);
  static std::atomic<std::uint32_t> domains{0};
  return new ibv_pd{context, ++domains};
}

int ibv_dealloc_pd(ibv_pd* domain) {
  delete domain;
  return 0;
}

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* /*address*/) {
  COUNT_CALL(__func__);
  return new ibv_ah{domain->context, domain, 0};
}

int ibv_destroy_ah(ibv_ah* handle) {
  delete handle;
  return 0;
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  constexpr std::array<std::pair<ibv_wc_status, const char*>, 10> texts{
      {{IBV_WC_GENERAL_ERR, "general error"},
       {IBV_WC_LOC_LEN_ERR, "local length error"},
       {IBV_WC_LOC_PROT_ERR, "local protection error"},
       {IBV_WC_WR_FLUSH_ERR, "flushed"},
       {IBV_WC_MW_BIND_ERR, "window error"},
       {IBV_WC_REM_INV_REQ_ERR, "remote invalid request error"},
       {IBV_WC_REM_ACCESS_ERR, "remote access error"},
       {IBV_WC_REM_OP_ERR, "remote operation error"},
       {IBV_WC_RETRY_EXC_ERR, "out of retries"},
       {IBV_WC_RNR_RETRY_EXC_ERR, "the receiver is not ready"}}};
  const auto* const found = std::ranges::find(texts, status, &decltype(texts)::value_type::first);
  return found != texts.end() ? found->second : "success";
}

}  // extern "C"

}  // namespace weft::simulated_verbs

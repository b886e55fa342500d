// Weft finds these in place of libibverbs' functions. Those that are inline go through each open device's own table.
#include "rdma/support/card.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

namespace weft::test {
namespace {

/// The entries that were replaced in a device's table.
struct DriverCalls {
  decltype(ibv_context_ops::post_send) post_send;
  decltype(verbs_context::query_port) query_port;
  decltype(verbs_context::query_device_ex) query_device;
};

struct Cards {
  std::mutex mutex;
  CardLimits limits;
  CardLog log;
  std::optional<CardLog::Way> guess;
  std::map<ibv_context*, DriverCalls> drivers;
};

Cards& the_cards() {
  static Cards cards;
  return cards;
}
auto with_cards(const auto& function) {
  Cards& cards = the_cards();
  const std::scoped_lock lock{cards.mutex};
  return function(cards);
}
CardLimits card_limits() {
  return with_cards([](Cards& cards) { return cards.limits; });
}
DriverCalls driver_of(ibv_context* context) {
  return with_cards([&](Cards& cards) { return cards.drivers.at(context); });
}

template <class Number>
void lower(Number& value, std::uint64_t limit) {
  if (std::cmp_greater(+value, limit)) value = static_cast<Number>(limit);
}

std::nullptr_t refuse(int error) {
  errno = error;
  return nullptr;
}

void lower_device(ibv_device_attr& device) {
  const CardLimits limits = card_limits();
  if (!limits.has_shared_receive_queues) device.max_srq = device.max_srq_wr = device.max_srq_sge = 0;
  if (!limits.has_atomics) device.atomic_cap = IBV_ATOMIC_NONE;
  if (!limits.has_memory_windows) {
    device.max_mw = 0;
    device.device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
  }
  for (int* entries : {&device.max_sge, &device.max_sge_rd, &device.max_srq_sge}) {
    lower(*entries, limits.max_scatter_entries);
  }
  lower(device.max_qp_wr, limits.max_queue_depth);
  lower(device.max_qp_rd_atom, limits.max_reads_in_flight);
  lower(device.max_qp_init_rd_atom, limits.max_reads_in_flight);
  lower(device.max_mr_size, limits.max_registration_bytes);
}

/// Says whether it was within the limits already.
bool lower_queue_pair(ibv_qp_cap& queue_pair) {
  const CardLimits limits = card_limits();
  bool fits = true;
  for (const auto& [value, limit] : {std::pair{&queue_pair.max_send_wr, limits.max_queue_depth},
                                     {&queue_pair.max_recv_wr, limits.max_queue_depth},
                                     {&queue_pair.max_send_sge, limits.max_scatter_entries},
                                     {&queue_pair.max_recv_sge, limits.max_scatter_entries},
                                     {&queue_pair.max_inline_data, limits.max_inline_bytes}}) {
    fits = fits && *value <= limit;
    lower(*value, limit);
  }
  return fits;
}

/// The packets that prove a new queue pair, which are no part of any transfer.
bool is_proof(const ibv_send_wr& request) {
  return (request.opcode == IBV_WR_RDMA_WRITE || request.opcode == IBV_WR_RDMA_READ) &&
         request.wr.rdma.remote_addr == 0;
}

void note_request(const ibv_send_wr& request, const CardLimits& limits, CardLog& log) {
  std::uint64_t bytes = 0;
  for (int i = 0; i < request.num_sge; ++i) bytes += request.sg_list[i].length;
  EXPECT_LE(static_cast<std::uint32_t>(request.num_sge), limits.max_scatter_entries);
  EXPECT_LE(bytes, limits.max_message_bytes);
  ++log.work_requests;
  if ((request.send_flags & IBV_SEND_SIGNALED) != 0) ++log.signalled_requests;
  if ((request.send_flags & IBV_SEND_INLINE) != 0) {
    EXPECT_LE(bytes, limits.max_inline_bytes);
    ++log.inline_requests;
  }
  if (is_proof(request)) return;
  const ibv_wr_opcode kind = request.opcode;
  ++log.by_opcode[kind];
  if (kind == IBV_WR_BIND_MW) log.ways_in.push_back({request.bind_mw.bind_info.addr, request.bind_mw.rkey});
  if (kind == IBV_WR_RDMA_WRITE || kind == IBV_WR_RDMA_WRITE_WITH_IMM) log.bytes_written += bytes;
  if (kind == IBV_WR_SEND || kind == IBV_WR_SEND_WITH_IMM) log.bytes_sent += bytes;
  if (kind == IBV_WR_RDMA_READ) log.bytes_read += bytes;
  if (kind == IBV_WR_ATOMIC_CMP_AND_SWP || kind == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    EXPECT_TRUE(limits.has_atomics);
    ++log.atomics;
  }
}

int noting_post_send(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused) {
  with_cards([&](Cards& cards) {
    ++cards.log.doorbells;
    std::uint32_t length = 0;
    for (ibv_send_wr* request = first; request != nullptr; request = request->next, ++length) {
      const bool is_bulk = request->num_sge == 1 && request->sg_list[0].length > 1 && !is_proof(*request) &&
                           (request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_READ);
      if (is_bulk && cards.guess) {
        request->wr.rdma = {cards.guess->address, cards.guess->key};
        cards.guess.reset();
      }
      note_request(*request, cards.limits, cards.log);
    }
    EXPECT_LE(length, cards.limits.max_queue_depth);
  });
  return driver_of(queue_pair->context).post_send(queue_pair, first, refused);
}

int lowering_query_port(ibv_context* context, std::uint8_t number, ibv_port_attr* port, std::size_t size) {
  const int error = driver_of(context).query_port(context, number, port, size);
  if (error == 0) lower(port->max_msg_sz, card_limits().max_message_bytes);
  return error;
}

int lowering_query_device(ibv_context* context, const ibv_query_device_ex_input* input, ibv_device_attr_ex* device,
                          std::size_t size) {
  const int error = driver_of(context).query_device(context, input, device, size);
  if (error == 0) lower_device(device->orig_attr);
  if (!card_limits().has_on_demand_paging) device->odp_caps = {};
  return error;
}

void stand_in_front_of(ibv_context* context) {
  verbs_context* extended = verbs_get_ctx(context);
  with_cards([&](Cards& cards) {
    cards.drivers[context] = {std::exchange(context->ops.post_send, noting_post_send),
                              std::exchange(extended->query_port, lowering_query_port),
                              std::exchange(extended->query_device_ex, lowering_query_device)};
    if (!cards.limits.has_wr_calls) extended->create_qp_ex = nullptr;
    if (!cards.limits.has_memory_windows) context->ops.alloc_mw = nullptr;
  });
}

}  // namespace

std::map<std::string, std::size_t> CardLog::registrations_of(std::span<const std::byte> memory) const {
  std::map<std::string, std::size_t> counts;
  for (const auto& [device, bytes] : registrations) {
    if (bytes.data() < memory.data() + memory.size() && memory.data() < bytes.data() + bytes.size()) ++counts[device];
  }
  return counts;
}

void limit_cards(const CardLimits& limits) {
  with_cards([&](Cards& cards) { cards.limits = limits; });
}

void misdirect_next_transfer(const CardLog::Way& way) {
  with_cards([&](Cards& cards) { cards.guess = way; });
}

CardLog take_card_log() {
  return with_cards([](Cards& cards) { return std::exchange(cards.log, {}); });
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

decltype(dlsym) __real_dlsym;
decltype(ibv_open_device) __real_ibv_open_device;
decltype(ibv_query_device) __real_ibv_query_device;
decltype(ibv_create_qp) __real_ibv_create_qp;
decltype(ibv_modify_qp) __real_ibv_modify_qp;
decltype(ibv_create_srq) __real_ibv_create_srq;
decltype(ibv_reg_mr_iova2) __real_ibv_reg_mr_iova2;

ibv_context* __wrap_ibv_open_device(ibv_device* device) {
  ibv_context* context = __real_ibv_open_device(device);
  if (context != nullptr) stand_in_front_of(context);
  return context;
}

int __wrap_ibv_query_device(ibv_context* context, ibv_device_attr* device) {
  const int error = __real_ibv_query_device(context, device);
  if (error == 0) lower_device(*device);
  return error;
}

ibv_qp* __wrap_ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  if (wanted->qp_type == IBV_QPT_RC && !card_limits().has_reliable_connections) return refuse(EOPNOTSUPP);
  if (with_cards([&](Cards& cards) { return cards.limits.refuses_paths &= wanted->srq == nullptr; }))
    return refuse(ENOMEM);
  // As Alibaba's card does, which has no shared queues.
  if (!card_limits().has_shared_receive_queues && wanted->cap.max_recv_wr == 0) return refuse(EINVAL);
  if (ibv_qp_cap asked = wanted->cap; !lower_queue_pair(asked)) return refuse(EINVAL);
  ibv_qp* queue_pair = __real_ibv_create_qp(domain, wanted);
  if (queue_pair != nullptr) lower_queue_pair(wanted->cap);  // The driver may have rounded up.
  return queue_pair;
}

int __wrap_ibv_modify_qp(ibv_qp* queue_pair, ibv_qp_attr* change, int mask) {
  const std::uint32_t max_reads = card_limits().max_reads_in_flight;
  if ((mask & IBV_QP_MAX_QP_RD_ATOMIC) != 0 && change->max_rd_atomic > max_reads) return EINVAL;
  if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) != 0 && change->max_dest_rd_atomic > max_reads) return EINVAL;
  if ((mask & IBV_QP_AV) != 0) {
    const CardLog::Route route{queue_pair->context->device->name, change->ah_attr};
    with_cards([&](Cards& cards) { cards.log.routes.push_back(route); });
    if (!card_limits().finds_peers) {
      std::this_thread::sleep_for(std::chrono::milliseconds{500});
      return ETIMEDOUT;
    }
  }
  return __real_ibv_modify_qp(queue_pair, change, mask);
}

ibv_srq* __wrap_ibv_create_srq(ibv_pd* domain, ibv_srq_init_attr* wanted) {
  if (!card_limits().has_shared_receive_queues) return refuse(EOPNOTSUPP);
  if (wanted->attr.max_sge > card_limits().max_scatter_entries) return refuse(EINVAL);
  with_cards([](Cards& cards) { ++cards.log.shared_receive_queues; });
  return __real_ibv_create_srq(domain, wanted);
}

ibv_mr* __wrap_ibv_reg_mr_iova2(ibv_pd* domain, void* address, std::size_t size, std::uint64_t iova, unsigned access) {
  const CardLimits limits = card_limits();
  if (size > limits.max_registration_bytes) return refuse(EINVAL);
  if ((access & IBV_ACCESS_MW_BIND) != 0 && !limits.has_memory_windows) return refuse(EINVAL);
  ibv_mr* registration = __real_ibv_reg_mr_iova2(domain, address, size, iova, access);
  if (registration == nullptr || (access & IBV_ACCESS_ON_DEMAND) != 0) return registration;
  with_cards([&](Cards& cards) {
    cards.log.registrations.push_back({domain->context->device->name, {static_cast<std::byte*>(address), size}});
    if ((access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) != 0)
      cards.log.ways_in.push_back({iova, registration->rkey});
  });
  return registration;
}

/// For each name, the function of that name with __wrap_ in front, if this program has one.
void* __wrap_dlsym(void* library, const char* name) {
  void* wrapper = __real_dlsym(RTLD_DEFAULT, (std::string{"__wrap_"} + name).c_str());
  return wrapper != nullptr ? wrapper : __real_dlsym(library, name);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace weft::test

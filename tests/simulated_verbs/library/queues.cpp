// Completion queues with their channels, shared receive queues and queue pairs.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "library/device.hpp"

namespace weft::simulated_verbs {
namespace {

constexpr std::uint32_t deepest_queue = 32767, ece_vendor = 0x15b3;

int poll_cq(ibv_cq* queue, int room, ibv_wc* entries) {
  COUNT_CALL("ibv_poll_cq");
  auto& completions = static_cast<Completions&>(*queue);
  CompletionRing& ring = *completions.ring;
  if (ring.taken == ring.written) return 0;
  const std::scoped_lock lock{completions.polling};
  int count = 0;
  for (; count < room && ring.taken != ring.written; ++ring.taken) {
    const Completion& completion = ring[ring.taken];
    if (completion.pair == 0) continue;
    if (completion.sequence != 0) reinterpret_cast<Pair*>(completion.pair)->polled = completion.sequence;
    entries[count++] = completion.entry;
  }
  return count;
}

int req_notify_cq(ibv_cq* queue, int /*solicited_only*/) {
  COUNT_CALL("ibv_req_notify_cq");
  static_cast<Completions&>(*queue).ring->is_armed = true;
  return 0;
}

/// As mlx5 does when a queue pair is reset or destroyed.
void discard_completions(Pair& pair) {
  for (ibv_cq* queue : {pair.qp_base.send_cq, pair.qp_base.recv_cq}) {
    auto& completions = static_cast<Completions&>(*queue);
    CompletionRing& ring = *completions.ring;
    const std::scoped_lock lock{completions.polling};
    for (std::uint64_t index = ring.taken; index != ring.written; ++index) {
      if (ring[index].pair == reinterpret_cast<std::uintptr_t>(&pair)) ring[index].pair = 0;
    }
  }
}

ibv_qp* make_pair(ibv_pd* domain, const auto& wanted, std::uint64_t wr_calls) {
  COUNT_CALL("ibv_create_qp");
  Device& device = Device::of(domain->context);
  const ibv_qp_cap& capacity = wanted.cap;
  if (wanted.qp_type != IBV_QPT_RC || (wr_calls != 0 && !device.card().has_wr_calls)) return refuse(EOPNOTSUPP);
  if (std::max(capacity.max_send_wr, capacity.max_recv_wr) > deepest_queue || capacity.max_inline_data > max_inline ||
      std::max(capacity.max_send_sge, capacity.max_recv_sge) > max_pieces) {
    return refuse(EINVAL);
  }
  auto* pair = new Pair{};
  const Answer made = device.line.ask(order::MakePair{domain->handle, wanted.send_cq->handle, wanted.recv_cq->handle,
                                                      wanted.srq != nullptr ? wanted.srq->handle : 0, capacity,
                                                      reinterpret_cast<std::uintptr_t>(pair)});
  if (made.error != 0) {
    delete pair;
    return refuse(made.error);
  }
  pair->qp_base = {domain->context,
                   wanted.qp_context,
                   domain,
                   wanted.send_cq,
                   wanted.recv_cq,
                   wanted.srq,
                   made.handle,
                   made.handle,
                   IBV_QPS_RESET,
                   IBV_QPT_RC,
                   {},
                   {},
                   0};
  pair->capacity = capacity;
  pair->signals_all = wanted.sq_sig_all != 0;
  pair->wr_calls = wr_calls;
  pair->batch.reserve(capacity.max_send_wr);  // Posting allocates nothing.
  if (wr_calls != 0) add_wr_calls(*pair);
  const std::scoped_lock lock{device.pairs_mutex};
  device.pairs[made.handle] = pair;
  return &pair->qp_base;
}

ibv_qp* create_qp_ex(ibv_context* /*context*/, ibv_qp_init_attr_ex* wanted) {
  if (wanted->comp_mask != (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) return refuse(EOPNOTSUPP);
  return make_pair(wanted->pd, *wanted, wanted->send_ops_flags);
}

int destroy(ibv_context* context, std::uint32_t handle) {
  return Device::of(context).line.ask(order::Destroy{handle}).error;
}

}  // namespace

void add_queue_calls(Device& device) {
  device.context.ops.poll_cq = poll_cq;
  device.context.ops.req_notify_cq = req_notify_cq;
  device.create_qp_ex = create_qp_ex;
}

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  COUNT_CALL(__func__);
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return nullptr;
  ::fcntl(ends[1], F_SETFL, O_NONBLOCK);
  return new Channel{{context, ends[0], 0}, ends[1]};
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  ::close(channel->fd);
  ::close(static_cast<Channel*>(channel)->write_end);
  delete static_cast<Channel*>(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int size, void* user, ibv_comp_channel* channel, int /*vector*/) {
  COUNT_CALL(__func__);
  const std::size_t bytes = CompletionRing::bytes_for(static_cast<std::uint64_t>(size));
  const int file = ::memfd_create("simulated-completions", MFD_CLOEXEC);
  if (file < 0) return nullptr;
  void* pages = ::ftruncate(file, static_cast<off_t>(bytes)) != 0
                    ? MAP_FAILED
                    : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  Line& line = Device::of(context).line;
  if (pages != MAP_FAILED) static_cast<CompletionRing*>(pages)->size = static_cast<std::uint64_t>(size);
  const Answer made = pages != MAP_FAILED ? line.ask(order::MakeCompletions{}, file) : Answer{ENOMEM};
  ::close(file);
  if (made.error != 0) {
    if (pages != MAP_FAILED) ::munmap(pages, bytes);
    return refuse(made.error);
  }
  ibv_cq* queue = new Completions{
      {context, channel, user, made.handle, size, {}, {}, 0, 0}, {}, static_cast<CompletionRing*>(pages)};
  if (channel != nullptr) {
    line.ask(order::SetChannel{made.handle, reinterpret_cast<std::uintptr_t>(queue)},
             static_cast<Channel*>(channel)->write_end);
  }
  return queue;
}

int ibv_destroy_cq(ibv_cq* queue) {
  if (const int error = destroy(queue->context, queue->handle)) return error;
  auto* completions = static_cast<Completions*>(queue);
  ::munmap(completions->ring, CompletionRing::bytes_for(completions->ring->size));
  delete completions;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** user) {
  COUNT_CALL(__func__);
  std::uint64_t cookie = 0;
  if (::read(channel->fd, &cookie, sizeof cookie) <= 0) return -1;
  *queue = reinterpret_cast<ibv_cq*>(cookie);
  *user = (*queue)->cq_context;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* /*queue*/, unsigned /*count*/) {}

ibv_srq* ibv_create_srq(ibv_pd* domain, ibv_srq_init_attr* wanted) {
  COUNT_CALL(__func__);
  if (wanted->attr.max_wr > deepest_queue || wanted->attr.max_sge > max_pieces) return refuse(EINVAL);
  const Answer made = Device::of(domain->context).line.ask(order::MakeReceives{wanted->attr.max_wr});
  if (made.error != 0) return refuse(made.error);
  return new ibv_srq{domain->context, wanted->srq_context, domain, made.handle, {}, {}, 0};
}

int ibv_destroy_srq(ibv_srq* queue) {
  const int error = destroy(queue->context, queue->handle);
  if (error == 0) delete queue;
  return error;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) { return make_pair(domain, *wanted, 0); }

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* pair) { return Pair::of(pair).wr_calls != 0 ? &Pair::of(pair) : nullptr; }

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* attributes, int mask) {
  COUNT_CALL(__func__);
  const int error = Device::of(pair->context).line.ask(order::Modify{pair->handle, mask, *attributes}).error;
  if (error != 0 || (mask & IBV_QP_STATE) == 0) return error;
  pair->state = attributes->qp_state;
  if (pair->state == IBV_QPS_RESET) {
    discard_completions(Pair::of(pair));
    Pair::of(pair).polled = Pair::of(pair).posted;
  }
  return 0;
}

int ibv_query_ece(ibv_qp* pair, ibv_ece* ece) {
  COUNT_CALL(__func__);
  const std::uint32_t offered = Device::of(pair->context).card().ece_options;
  if (offered == 0) return EOPNOTSUPP;
  *ece = {ece_vendor, pair->state > IBV_QPS_INIT ? Pair::of(pair).ece_options : offered, 0};
  return 0;
}

int ibv_set_ece(ibv_qp* pair, ibv_ece* ece) {
  COUNT_CALL(__func__);
  if (ece->vendor_id != ece_vendor) return EINVAL;
  const Answer granted = Device::of(pair->context).line.ask(order::SetEce{pair->handle, ece->options});
  if (granted.error == 0) ece->options = Pair::of(pair).ece_options = granted.value;
  return granted.error;
}

int ibv_destroy_qp(ibv_qp* pair) {
  COUNT_CALL(__func__);
  Device& device = Device::of(pair->context);
  Pair& whole = Pair::of(pair);
  if (const int error = destroy(pair->context, pair->handle)) return error;
  {
    const std::scoped_lock lock{device.pairs_mutex};
    device.pairs.erase(pair->handle);
  }
  while (whole.unacknowledged_events != 0) std::this_thread::yield();
  discard_completions(whole);
  delete &whole;
  return 0;
}

}  // extern "C"

}  // namespace weft::simulated_verbs

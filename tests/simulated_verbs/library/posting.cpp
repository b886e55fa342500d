// Posting work requests, as a list or through the ibv_wr_ calls. Both fill a batch, which goes to the fabric whole.
#include <algorithm>

#include "library/device.hpp"

namespace weft::simulated_verbs {
namespace {

Pair& whole(ibv_qp_ex* pair) { return static_cast<Pair&>(*pair); }

/// Returns a request that goes nowhere if the queue is full.
Request& add_request(Pair& pair, ibv_wr_opcode opcode, std::uint64_t id, unsigned flags) {
  static thread_local Request nowhere;
  const std::uint64_t sequence = pair.posted + pair.batch.size() + 1;
  if (sequence - pair.polled > pair.capacity.max_send_wr) pair.batch_error = ENOMEM;
  Request& request = pair.batch_error != 0 ? nowhere : pair.batch.emplace_back();
  request.id = id;
  request.sequence = sequence;
  request.opcode = opcode;
  request.flags = (flags & ~IBV_SEND_INLINE) | (pair.signals_all ? IBV_SEND_SIGNALED : 0);
  return request;
}

void set_pieces(Request& request, std::span<const ibv_sge> pieces) {
  std::ranges::copy(pieces, request.pieces.begin());
  request.piece_count = static_cast<unsigned>(pieces.size());
  for (const ibv_sge& piece : pieces) request.size += piece.length;
}

void give_pieces(Pair& pair, std::span<const ibv_sge> pieces) {
  pair.lacks_data = false;
  if (pieces.size() > pair.capacity.max_send_sge) pair.batch_error = EINVAL;
  if (pair.batch_error == 0) set_pieces(pair.batch.back(), pieces);
}

void give_inline(Pair& pair, const void* data, std::size_t size) {
  pair.lacks_data = false;
  if (pair.batch_error != 0) return;
  Request& request = pair.batch.back();
  if (request.size + size > pair.capacity.max_inline_data || request.opcode >= IBV_WR_RDMA_READ) {
    pair.batch_error = EINVAL;
    return;
  }
  std::memcpy(request.bytes.data() + std::exchange(request.size, request.size + size), data, size);
  request.flags |= IBV_SEND_INLINE;
}

void aim(Request& request, std::uint32_t rkey, std::uint64_t address, std::uint64_t operand = 0,
         std::uint64_t swap = 0) {
  request.rkey = rkey;
  request.address = address;
  request.operand = operand;
  request.swap = swap;
}

void aim_window(Request& request, std::uint32_t rkey, const ibv_mw_bind_info& memory) {
  aim(request, rkey, memory.addr);
  request.size = memory.length;
  request.bound_lkey = memory.mr->lkey;
  request.bound_access = memory.mw_access_flags;
}

/// Posts nothing of a batch with an error.
int ring_doorbell(Pair& pair) {
  if (std::exchange(pair.lacks_data, false)) pair.batch_error = EINVAL;
  int error = std::exchange(pair.batch_error, 0);
  for (std::span<const Request> rest = pair.batch; !rest.empty() && error == 0;) {
    const auto part = rest.first(std::min<std::size_t>(rest.size(), max_batch));
    error = Device::of(pair.qp_base.context)
                .line.ask(order::Post{pair.qp_base.handle, true}, -1, std::as_bytes(part))
                .error;
    pair.posted += error == 0 ? part.size() : 0;
    rest = rest.subspan(part.size());
  }
  pair.batch.clear();
  return error;
}

int post_send(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused) {
  COUNT_CALL("ibv_post_send");
  Pair& pair = Pair::of(queue_pair);
  const std::scoped_lock lock{pair.posting};
  for (const ibv_send_wr* each = first; each != nullptr; each = each->next) {
    const ibv_wr_opcode opcode = each->opcode;
    Request& request = add_request(pair, opcode, each->wr_id, each->send_flags);
    const std::span pieces{each->sg_list, static_cast<std::size_t>(each->num_sge)};
    request.immediate = each->imm_data;
    if (opcode > IBV_WR_BIND_MW) {
      pair.batch_error = EOPNOTSUPP;
    } else if (opcode == IBV_WR_BIND_MW) {
      aim_window(request, each->bind_mw.rkey, each->bind_mw.bind_info);
    } else if (opcode == IBV_WR_LOCAL_INV) {
      aim(request, each->invalidate_rkey, 0);
    } else if (const auto& atomic = each->wr.atomic; opcode >= IBV_WR_ATOMIC_CMP_AND_SWP) {
      aim(request, atomic.rkey, atomic.remote_addr, atomic.compare_add, atomic.swap);
    } else {
      aim(request, each->wr.rdma.rkey, each->wr.rdma.remote_addr);
    }
    if ((each->send_flags & IBV_SEND_INLINE) == 0) {
      give_pieces(pair, pieces);
    } else {
      for (const ibv_sge& piece : pieces) give_inline(pair, reinterpret_cast<const void*>(piece.addr), piece.length);
    }
  }
  *refused = first;
  return ring_doorbell(pair);
}

int post_receives(ibv_context* context, std::uint32_t handle, ibv_recv_wr* first, ibv_recv_wr** refused) {
  for (ibv_recv_wr* each = *refused = first; each != nullptr; *refused = each = each->next) {
    if (static_cast<unsigned>(each->num_sge) > max_pieces) return EINVAL;
    Request request;
    request.id = each->wr_id;
    set_pieces(request, {each->sg_list, static_cast<std::size_t>(each->num_sge)});
    const Answer answer =
        Device::of(context).line.ask(order::Post{handle, false}, -1, std::as_bytes(std::span{&request, 1}));
    if (answer.error != 0) return answer.error;
  }
  return 0;
}

/// Only the operations that the queue pair was made for are allowed.
Request& begin(ibv_qp_ex* pair, ibv_wr_opcode opcode) {
  if ((whole(pair).wr_calls & (1U << opcode)) == 0) whole(pair).batch_error = EOPNOTSUPP;
  if (std::exchange(whole(pair).lacks_data, opcode < IBV_WR_LOCAL_INV)) whole(pair).batch_error = EINVAL;
  return add_request(whole(pair), opcode, pair->wr_id, pair->wr_flags);
}

}  // namespace

void add_posting_calls(Device& device) {
  ibv_context_ops& calls = device.context.ops;
  calls.post_send = post_send;
  calls.post_recv = [](ibv_qp* pair, ibv_recv_wr* first, ibv_recv_wr** refused) {
    COUNT_CALL("ibv_post_recv");
    return pair->srq != nullptr ? EINVAL : post_receives(pair->context, pair->handle, first, refused);
  };
  calls.post_srq_recv = [](ibv_srq* queue, ibv_recv_wr* first, ibv_recv_wr** refused) {
    COUNT_CALL("ibv_post_srq_recv");
    return post_receives(queue->context, queue->handle, first, refused);
  };
}

void add_wr_calls(Pair& pair) {
  using std::uint32_t, std::uint64_t;
  pair.wr_start = [](ibv_qp_ex* it) { whole(it).posting.lock(); };
  pair.wr_complete = [](ibv_qp_ex* it) {
    COUNT_CALL("ibv_wr_complete");
    const std::scoped_lock lock{std::adopt_lock, whole(it).posting};
    return ring_doorbell(whole(it));
  };
  pair.wr_abort = [](ibv_qp_ex* it) {
    const std::scoped_lock lock{std::adopt_lock, whole(it).posting};
    whole(it).batch.clear();
    whole(it).batch_error = 0;
    whole(it).lacks_data = false;
  };
  pair.wr_send = [](ibv_qp_ex* it) { begin(it, IBV_WR_SEND); };
  pair.wr_send_imm = [](ibv_qp_ex* it, __be32 immediate) { begin(it, IBV_WR_SEND_WITH_IMM).immediate = immediate; };
  pair.wr_rdma_read = [](ibv_qp_ex* it, uint32_t rkey, uint64_t at) { aim(begin(it, IBV_WR_RDMA_READ), rkey, at); };
  pair.wr_rdma_write = [](ibv_qp_ex* it, uint32_t rkey, uint64_t at) { aim(begin(it, IBV_WR_RDMA_WRITE), rkey, at); };
  pair.wr_rdma_write_imm = [](ibv_qp_ex* it, uint32_t rkey, uint64_t at, __be32 immediate) {
    Request& request = begin(it, IBV_WR_RDMA_WRITE_WITH_IMM);
    aim(request, rkey, at);
    request.immediate = immediate;
  };
  pair.wr_atomic_cmp_swp = [](ibv_qp_ex* it, uint32_t rkey, uint64_t at, uint64_t expected, uint64_t swap) {
    aim(begin(it, IBV_WR_ATOMIC_CMP_AND_SWP), rkey, at, expected, swap);
  };
  pair.wr_atomic_fetch_add = [](ibv_qp_ex* it, uint32_t rkey, uint64_t at, uint64_t operand) {
    aim(begin(it, IBV_WR_ATOMIC_FETCH_AND_ADD), rkey, at, operand);
  };
  pair.wr_bind_mw = [](ibv_qp_ex* it, ibv_mw* /*window*/, uint32_t rkey, const ibv_mw_bind_info* memory) {
    aim_window(begin(it, IBV_WR_BIND_MW), rkey, *memory);
  };
  pair.wr_local_inv = [](ibv_qp_ex* it, uint32_t rkey) { aim(begin(it, IBV_WR_LOCAL_INV), rkey, 0); };
  pair.wr_set_inline_data = [](ibv_qp_ex* it, void* data, std::size_t size) { give_inline(whole(it), data, size); };
  pair.wr_set_sge_list = [](ibv_qp_ex* it, std::size_t count, const ibv_sge* pieces) {
    give_pieces(whole(it), {pieces, count});
  };
  pair.wr_set_sge = [](ibv_qp_ex* it, uint32_t lkey, uint64_t at, uint32_t size) {
    const ibv_sge piece{at, size, lkey};
    give_pieces(whole(it), {&piece, 1});
  };
}

}  // namespace weft::simulated_verbs

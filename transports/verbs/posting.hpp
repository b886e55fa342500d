// Hands a chain of work requests to a card through the ibv_wr_ calls.
#pragma once

#include "transports/verbs/library.hpp"

namespace weft::detail::verbs {

/// The operations to make a queue pair for, or 0 where `ibv_post_send` is to be used.
///
/// Knowing them, mlx5 leaves no room in each entry of the queue for a window's bind. Other drivers are not trusted with
/// these calls: Soft-RoCE's adds up the lengths of a list of pieces wrongly.
inline std::uint64_t wr_operations(const ibv_device_attr& device) noexcept {
  constexpr std::uint32_t mellanox = 0x02c9;
  constexpr std::uint64_t moves = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                                  IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
  constexpr std::uint64_t atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  return device.vendor_id != mellanox ? 0 : moves | (device.atomic_cap != IBV_ATOMIC_NONE ? atomics : 0);
}

/// Posts all of the chain with one doorbell, or none of it. An inline request has one piece. Returns an error number.
inline int post_by_wr_calls(ibv_qp_ex* pair, const ibv_send_wr* request) noexcept {
  ibv_wr_start(pair);
  for (; request != nullptr; request = request->next) {
    const auto& rdma = request->wr.rdma;
    const auto& atomic = request->wr.atomic;
    pair->wr_id = request->wr_id;
    pair->wr_flags = request->send_flags & ~IBV_SEND_INLINE;
    switch (request->opcode) {
      case IBV_WR_SEND_WITH_IMM:
        ibv_wr_send_imm(pair, request->imm_data);
        break;
      case IBV_WR_RDMA_WRITE:
        ibv_wr_rdma_write(pair, rdma.rkey, rdma.remote_addr);
        break;
      case IBV_WR_RDMA_WRITE_WITH_IMM:
        ibv_wr_rdma_write_imm(pair, rdma.rkey, rdma.remote_addr, request->imm_data);
        break;
      case IBV_WR_RDMA_READ:
        ibv_wr_rdma_read(pair, rdma.rkey, rdma.remote_addr);
        break;
      case IBV_WR_ATOMIC_FETCH_AND_ADD:
        ibv_wr_atomic_fetch_add(pair, atomic.rkey, atomic.remote_addr, atomic.compare_add);
        break;
      case IBV_WR_ATOMIC_CMP_AND_SWP:
        ibv_wr_atomic_cmp_swp(pair, atomic.rkey, atomic.remote_addr, atomic.compare_add, atomic.swap);
        break;
      default:
        ibv_wr_abort(pair);
        return EOPNOTSUPP;
    }
    // mlx5 ends a request in this call, so one without bytes needs it too.
    const ibv_sge* pieces = request->sg_list;
    if ((request->send_flags & IBV_SEND_INLINE) != 0) {
      ibv_wr_set_inline_data(pair, reinterpret_cast<void*>(pieces->addr), pieces->length);
    } else if (request->num_sge == 1) {
      ibv_wr_set_sge(pair, pieces->lkey, pieces->addr, pieces->length);
    } else {
      ibv_wr_set_sge_list(pair, static_cast<std::size_t>(request->num_sge), pieces);
    }
  }
  return ibv_wr_complete(pair);
}

}  // namespace weft::detail::verbs

// libibverbs and libmlx5, loaded when a machine turns out to have RDMA, so that a program also starts without them.
//
// In this namespace each function's own name is a pointer to it. The calls that move data are inline in verbs.h, and go
// straight to a device's driver.
#pragma once

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>

#undef ibv_query_port

namespace weft::detail::verbs {

/// Loads them, once. Returns why that has failed, or nothing. No other function here may be called before it succeeds.
const std::string& load_library();

// clang-format off
#define WEFT_VERBS_FUNCTIONS(X)                                                                                       \
  X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_get_device_name) X(ibv_open_device) X(ibv_close_device)        \
  X(ibv_query_device) X(_ibv_query_gid_table) X(ibv_query_pkey) X(ibv_is_fork_initialized) X(ibv_fork_init)           \
  X(ibv_get_async_event) X(ibv_ack_async_event) X(ibv_alloc_pd) X(ibv_dealloc_pd) X(ibv_reg_mr_iova2)                 \
  X(ibv_reg_dmabuf_mr) X(ibv_dereg_mr) X(ibv_create_comp_channel) X(ibv_destroy_comp_channel) X(ibv_create_cq)        \
  X(ibv_destroy_cq) X(ibv_get_cq_event) X(ibv_ack_cq_events) X(ibv_create_srq) X(ibv_destroy_srq) X(ibv_create_qp)    \
  X(ibv_qp_to_qp_ex) X(ibv_modify_qp) X(ibv_query_ece) X(ibv_set_ece) X(ibv_destroy_qp) X(ibv_create_ah)              \
  X(ibv_destroy_ah) X(ibv_wc_status_str)
// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses,readability-identifier-naming): libibverbs names them.
#define WEFT_DECLARE_VERB(name) inline decltype(&::name) name = nullptr;
WEFT_VERBS_FUNCTIONS(WEFT_DECLARE_VERB)
#undef WEFT_DECLARE_VERB
// NOLINTEND(bugprone-macro-parentheses,readability-identifier-naming)

// The wrappers that verbs.h has for these two would need the library at link time. As objects, they hide those.

inline constexpr auto ibv_query_port = [](ibv_context* device, std::uint8_t port, ibv_port_attr* attributes) {
  const verbs_context* calls = verbs_get_ctx_op(device, query_port);
  return calls != nullptr ? calls->query_port(device, port, attributes, sizeof *attributes) : EOPNOTSUPP;
};

inline constexpr auto ibv_create_qp_ex = [](ibv_context* device, ibv_qp_init_attr_ex* attributes) {
  const verbs_context* calls = verbs_get_ctx_op(device, create_qp_ex);
  return calls != nullptr ? calls->create_qp_ex(device, attributes) : nullptr;
};

// Data Direct: a second PCI function, through which a ConnectX-8 or later reaches the GPU beside it.

/// That function's folder under sysfs. Empty if the card has none, or if libmlx5 is too old to tell.
std::string data_direct_path(ibv_context* device);
/// As `ibv_reg_dmabuf_mr`, for a card with such a path. `address` must be the start of a page.
ibv_mr* register_data_direct(ibv_pd* domain, std::size_t size, std::uint64_t address, int dma_buf, int access);

}  // namespace weft::detail::verbs

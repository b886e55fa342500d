// Owners for the objects of libibverbs, and the steps that make and connect a queue pair.
#pragma once

#include <memory>

#include "transports/verbs/library.hpp"
#include "transports/verbs/wire.hpp"

namespace weft::detail::verbs {

struct Destroy {
  void operator()(ibv_device** list) const noexcept { ibv_free_device_list(list); }
  void operator()(ibv_context* context) const noexcept { ibv_close_device(context); }
  void operator()(ibv_pd* domain) const noexcept { ibv_dealloc_pd(domain); }
  void operator()(ibv_mr* region) const noexcept { ibv_dereg_mr(region); }
  void operator()(ibv_mw* window) const noexcept { ibv_dealloc_mw(window); }
  void operator()(ibv_comp_channel* channel) const noexcept { ibv_destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const noexcept { ibv_destroy_cq(queue); }
  void operator()(ibv_srq* queue) const noexcept { ibv_destroy_srq(queue); }
  void operator()(ibv_qp* pair) const noexcept { ibv_destroy_qp(pair); }
  void operator()(ibv_ah* handle) const noexcept { ibv_destroy_ah(handle); }
};
template <class Object>
using Owned = std::unique_ptr<Object, Destroy>;

/// Empty if no limit binds this thread.
std::optional<std::uint64_t> locked_memory_limit() noexcept;

/// Throws "DEVICE cannot WHAT: reason", and names the locked-memory limit where that may be the cause.
[[noreturn]] void throw_device_error(const ibv_context* device, std::string_view what, int error_number);

/// Owns the object that a call has just returned, or throws with its `errno` if that is null.
template <class Object>
Owned<Object> own(Object* object, const ibv_context* device, std::string_view what) {
  if (object == nullptr) throw_device_error(device, what, errno);
  return Owned<Object>{object};
}

/// What a queue pair needs to get from a local port to a remote one.
struct PathRecord {
  std::uint8_t port = 1;
  int gid_index = 0;
  int pkey_index = 0;
  std::uint32_t max_message = 0;
  bool needs_global_route = false;  ///< Even on InfiniBand, as a virtual function does.
  PortAddress local;
  PortAddress remote;
  std::uint8_t service_level = 0;
  std::uint8_t traffic_class = 0;
  std::chrono::nanoseconds timeout{};

  /// Throws, naming the fix, if the port cannot be used now.
  static PathRecord from(ibv_context* device, const PortDescription& port, const PortAddress& remote,
                         const Config& config);
  /// The largest that both ports have, up to `limit`.
  [[nodiscard]] ibv_mtu mtu(std::uint32_t limit) const noexcept;
  [[nodiscard]] ibv_ah_attr address(std::uint32_t flow_label) const noexcept;
};

/// Makes an RC queue pair with as much inline data as the device allows, and writes that size back. It is made for the
/// ibv_wr_ calls of `operations`, if there are any and the device has them. Throws.
Owned<ibv_qp> create_qp(ibv_pd* domain, ibv_qp_init_attr& attributes, std::uint64_t operations = 0);
/// What the card of a new queue pair offers, or nothing.
EceOptions ece_of(ibv_qp* pair) noexcept;
/// Moves a new queue pair through INIT and RTR to RTS. Returns the options that the card has taken of `theirs`. Throws.
EceOptions connect_qp(ibv_qp* pair, const PathRecord& path, const QpAddress& mine, const QpAddress& theirs,
                      unsigned access);
/// Moves it to the error state. That fails only on a card that is gone.
void stop_qp(ibv_qp* pair) noexcept;

}  // namespace weft::detail::verbs

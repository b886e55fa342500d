// Making and connecting queue pairs.
#include "transports/verbs/objects.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "engine/settings/values.hpp"
#include "engine/support/text.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail::verbs {
namespace {

constexpr std::uint32_t most_inline = 128;
/// Soft-RoCE takes 7 to mean for ever.
constexpr std::uint8_t retries = 6;

/// Each try waits 4.096 us times two to this power.
std::uint8_t timeout_code(std::chrono::nanoseconds whole) {
  const auto units = static_cast<std::uint64_t>(whole.count()) / (retries + 1) / 4096;
  return static_cast<std::uint8_t>(std::clamp(static_cast<int>(std::bit_width(units)) - 1, 1, 31));
}

/// Fabrics make one class lossless, and by NVIDIA's recipes that is DSCP 26, here with the bit that allows ECN. Their
/// driver shows in sysfs if the administrator has chosen another.
std::uint8_t traffic_class_for(const PortDescription& port, const Config& config) {
  constexpr unsigned lossless = 106;
  constexpr std::string_view label = "Global tclass=";
  if (config.traffic_class) return static_cast<std::uint8_t>(*config.traffic_class);
  if (port.address.fabric != Fabric::roce_v2) return 0;
  const std::string line =
      first_line(concat("/sys/class/infiniband/", port.device.name, "/tc/", port.number, "/traffic_class"));
  const auto chosen = line.starts_with(label) ? CountValue{0, 255}.parse(line.substr(label.size())) : std::nullopt;
  return static_cast<std::uint8_t>(chosen.value_or(lossless));
}

ibv_qp* try_create_qp(ibv_pd* domain, ibv_qp_init_attr& attributes, std::uint64_t operations) {
  if (operations == 0) return ibv_create_qp(domain, &attributes);
  ibv_qp_init_attr_ex extended{};
  extended.qp_context = attributes.qp_context;
  extended.send_cq = attributes.send_cq;
  extended.recv_cq = attributes.recv_cq;
  extended.srq = attributes.srq;
  extended.cap = attributes.cap;
  extended.qp_type = attributes.qp_type;
  extended.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  extended.pd = domain;
  extended.send_ops_flags = operations;
  ibv_qp* pair = ibv_create_qp_ex(domain->context, &extended);
  if (pair == nullptr) return ibv_create_qp(domain, &attributes);
  attributes.cap = extended.cap;
  return pair;
}

/// CAP_IPC_LOCK lifts the limit, as in most pods that have a card. It counts only in the first user namespace, which
/// has a fixed inode.
bool may_lock_any_memory() noexcept {
  constexpr ino_t first_namespace = 0xefff'fffd;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> rights{};
  struct stat users{};
  return ::syscall(SYS_capget, &header, rights.data()) == 0 &&
         (rights[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 &&
         ::stat("/proc/self/ns/user", &users) == 0 && users.st_ino == first_namespace;
}

}  // namespace

std::optional<std::uint64_t> locked_memory_limit() noexcept {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY || may_lock_any_memory())
    return std::nullopt;
  return limit.rlim_cur;
}

void throw_device_error(const ibv_context* device, std::string_view what, int error_number) {
  std::string advice;
  const bool may_be_limit = error_number == ENOMEM || error_number == EPERM || error_number == EAGAIN;
  if (const auto limit = locked_memory_limit(); limit && may_be_limit) {
    advice = concat(". The locked-memory limit is ", size_text(*limit),
                    ": raise it with `ulimit -l unlimited`, systemd's LimitMEMLOCK or Docker's --ulimit memlock=-1");
  }
  make_error(Errc::out_of_resources, ibv_get_device_name(device->device), " cannot ", what, ": ",
             system_message(error_number), advice)
      .raise();
}

PathRecord PathRecord::from(ibv_context* device, const PortDescription& port, const PortAddress& remote,
                            const Config& config) {
  ibv_port_attr state{};
  if (const int error = ibv_query_port(device, port.number, &state))
    throw_device_error(device, "describe its port", error);
  const std::string name = port.address.name.text();
  if (state.state != IBV_PORT_ACTIVE)
    make_error(Errc::unreachable, "port ", name, " is down. Check its link and its cable").raise();
  const int gid_index = find_gid_index(device, port);
  if (gid_index < 0)
    make_error(Errc::unreachable, "port ", name, " has lost its GID. Give its interface its address back").raise();
  const std::uint16_t pkey = shared_pkey(port.address, remote);
  const int pkey_index = pkey != 0 ? find_pkey_index(device, port, pkey) : -1;
  if (pkey_index < 0) {
    make_error(Errc::unreachable, "port ", name, " no longer shares a partition with ", address_text(remote),
               ". Put both in one, in the subnet manager")
        .raise();
  }
  return {.port = port.number,
          .gid_index = gid_index,
          .pkey_index = pkey_index,
          .max_message = state.max_msg_sz,
          .needs_global_route = port.address.fabric != Fabric::infiniband || (state.flags & IBV_QPF_GRH_REQUIRED) != 0,
          .local = port.address,
          .remote = remote,
          .service_level = static_cast<std::uint8_t>(config.service_level),
          .traffic_class = traffic_class_for(port, config),
          .timeout = config.path_timeout};
}

ibv_mtu PathRecord::mtu(std::uint32_t limit) const noexcept {
  return static_cast<ibv_mtu>(
      std::clamp<std::uint32_t>(std::min<std::uint32_t>({local.mtu, remote.mtu, limit}), IBV_MTU_256, IBV_MTU_4096));
}

ibv_ah_attr PathRecord::address(std::uint32_t flow_label) const noexcept {
  ibv_ah_attr attributes{};
  attributes.dlid = remote.lid;
  attributes.sl = service_level;
  attributes.port_num = port;
  attributes.is_global = static_cast<std::uint8_t>(needs_global_route || remote.lid == 0);
  std::ranges::copy(remote.gid, std::begin(attributes.grh.dgid.raw));
  attributes.grh.sgid_index = static_cast<std::uint8_t>(gid_index);
  attributes.grh.flow_label = flow_label;
  attributes.grh.hop_limit = 255;
  attributes.grh.traffic_class = traffic_class;
  return attributes;
}

Owned<ibv_qp> create_qp(ibv_pd* domain, ibv_qp_init_attr& attributes, std::uint64_t operations) {
  attributes.qp_type = IBV_QPT_RC;
  // No attribute of the device says how much inline data it takes.
  for (std::uint32_t size = most_inline;; size = size > 32 ? size / 2 : 0) {
    ibv_qp_init_attr asked = attributes;
    asked.cap.max_inline_data = size;
    ibv_qp* pair = try_create_qp(domain, asked, operations);
    // Nor whether it makes a pair without a receive queue. Alibaba's does not.
    if (pair == nullptr && asked.srq == nullptr && asked.cap.max_recv_wr == 0) {
      asked.cap.max_recv_wr = 1;
      pair = try_create_qp(domain, asked, operations);
    }
    if (pair == nullptr && size != 0) continue;
    attributes.cap.max_inline_data = std::min(asked.cap.max_inline_data, most_inline);
    return own(pair, domain->context, "make a reliable (RC) queue pair");
  }
}

EceOptions ece_of(ibv_qp* pair) noexcept {
  ibv_ece offer{};
  return ibv_query_ece(pair, &offer) == 0 ? EceOptions{offer.vendor_id, offer.options} : EceOptions{};
}

EceOptions connect_qp(ibv_qp* pair, const PathRecord& path, const QpAddress& mine, const QpAddress& theirs,
                      unsigned access) {
  ibv_qp_attr state{};
  const auto go = [&](ibv_qp_state next, int fields) {
    state.qp_state = next;
    if (const int error = ibv_modify_qp(pair, &state, IBV_QP_STATE | fields))
      throw_device_error(pair->context, concat("connect to ", path.remote.name.text()), error);
  };
  state.port_num = path.port;
  state.pkey_index = static_cast<std::uint16_t>(path.pkey_index);
  state.qp_access_flags = access;
  go(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);

  // mlx5 hands them to the card with the next change of state, which has to be the one to RTR.
  ibv_ece wanted{theirs.ece.vendor, theirs.ece.options, 0};
  const bool has_ece = mine.ece.options != 0 && theirs.ece.options != 0 && mine.ece.vendor == theirs.ece.vendor &&
                       ibv_set_ece(pair, &wanted) == 0;

  state.ah_attr = path.address(mine.flow_label);
  if (theirs.needs_global_route != 0) state.ah_attr.is_global = 1;
  state.path_mtu = path.mtu(std::min(mine.mtu, theirs.mtu));
  state.dest_qp_num = theirs.number;
  state.rq_psn = theirs.first_psn;
  state.max_rd_atomic = state.max_dest_rd_atomic = std::min(mine.max_reads, theirs.max_reads);
  state.min_rnr_timer = 12;  // 0.64 ms. Credits see to it that nobody has to wait so.
  go(IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

  state.sq_psn = mine.first_psn;
  state.timeout = timeout_code(path.timeout);
  state.retry_cnt = retries;
  state.rnr_retry = 7;  // For ever: a peer that says "not ready" is there.
  go(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  return has_ece ? ece_of(pair) : EceOptions{};
}

void stop_qp(ibv_qp* pair) noexcept {
  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_ERR;
  ibv_modify_qp(pair, &state, IBV_QP_STATE);
}

}  // namespace weft::detail::verbs

// RDMA ports: what is known of each, and which pairs of them make the rails to a peer.
#pragma once

#include "transports/net/address.hpp"
#include "transports/net/handshake_socket.hpp"
#include "transports/topology/site.hpp"
#include "transports/topology/topology.hpp"

struct ibv_context;  // NOLINT(readability-identifier-naming): libibverbs names it.

namespace weft::detail::verbs {

using Gid = std::array<std::uint8_t, 16>;

enum class Fabric : std::uint8_t { infiniband, roce_v1, roce_v2 };

inline constexpr std::uint8_t largest_mtu = 5;  ///< IBV_MTU_4096.
inline constexpr std::uint16_t default_pkey = 0xffff, full_member_bit = 0x8000;

/// What a peer has to know of a port. It crosses the wire as it is.
struct PortAddress {
  WireText<32> name;  ///< "mlx5_0:1".
  Gid gid{};
  std::uint16_t lid = 0;
  Fabric fabric = Fabric::infiniband;
  std::uint8_t mtu = 0;          ///< An `ibv_mtu`.
  std::uint8_t subnet_bits = 0;  ///< How many of the GID's leading bits name its subnet.
  std::uint8_t unused = 0;
  std::uint16_t link_gbps = 0;  ///< 0 if unknown.
  Site site{};
  Site gpu_site{};           ///< Where GPUs reach it. Data Direct is a second way in, beside a GPU.
  std::uint64_t owners = 0;  ///< In an offer: a bit for each of its side's GPUs whose own card it is.
  /// Its first partition keys, those of full membership in front. A zero is none. RoCE has only the default one.
  std::array<std::uint16_t, 8> pkeys{default_pkey};

  [[nodiscard]] Site site_for(Site memory) const noexcept { return memory.gpu != 0 ? gpu_site : site; }
};
static_assert(sizeof(PortAddress) == 96);

bool is_on_one_subnet(const PortAddress& one, const PortAddress& other);
/// The key of `local` for the partition in which the two talk, or 0 if there is none. Both sides choose the same one.
std::uint16_t shared_pkey(const PortAddress& local, const PortAddress& remote);

struct PortDescription {
  DeviceDescription device;  ///< Named as libibverbs names it: "mlx5_0".
  std::uint8_t number = 1;
  PortAddress address;
  std::string interface;    ///< The network interface behind its GID, if there is one.
  std::string pci_path;     ///< The device's place under sysfs's devices, or empty.
  std::string direct_path;  ///< The same for its Data Direct function.
  int numa_node = -1;
  std::string problem;     ///< Why it cannot be a rail and what would mend that, or empty.
  unsigned gid_index = 0;  ///< When it was described. See `find_gid_index`.

  /// "mlx5_0:1". Unlike the name in `address`, it is never shortened.
  [[nodiscard]] std::string name() const;
};

/// What a RoCE GID is made from, the most useful first.
enum class GidKind : std::uint8_t { ipv4, ipv6, link_local };
GidKind kind_of(const Gid& gid);

struct GidEntry {
  unsigned index = 0;
  Gid gid{};
  Fabric fabric = Fabric::infiniband;
  std::string interface;
};

enum class PortState : std::uint8_t { down, link_only, active };

/// What a device says of a port, in terms that need no libibverbs.
struct PortFacts {
  std::string device;
  std::uint8_t number = 1;
  std::string obstacle;  ///< What rules it out whatever its state, or empty.
  PortState state = PortState::down;
  bool is_ethernet = false;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::vector<GidEntry> gids;  ///< The entries of its table that are not empty.
  std::string direct_path;     ///< Of its Data Direct function under sysfs, as libmlx5 gives it: "/devices/pci...".
  std::vector<std::uint16_t> pkeys{default_pkey};  ///< The entries of that table that are not empty.
};

/// Chooses the GID, and adds what sysfs knows. `interfaces` give the GID its subnet.
PortDescription describe_port(const PortFacts& facts, std::span<const Interface> interfaces, const Config& config,
                              const std::string& sysfs = "/sys");

/// "rxe0:1 (RoCE v2, 192.0.2.1/24)". Safe on whatever a peer sent.
std::string address_text(const PortAddress& address);

/// Every port of an open device, each with its best GID.
std::vector<PortDescription> describe_ports(ibv_context* device, const Config& config);
/// Where that GID stands in the port's table now, or -1. It may move when the link goes down and comes back.
int find_gid_index(ibv_context* device, const PortDescription& port);
/// The same for a partition key, which a subnet manager may move.
int find_pkey_index(ibv_context* device, const PortDescription& port, std::uint16_t pkey);
/// That of a key with which a port hears itself. -1 if it is only a limited member of each of its partitions.
int find_own_pkey_index(ibv_context* device, std::uint8_t port);
/// Whether WEFT_NET_DEVICES allows it, by its device, its device and number, or its interface.
bool is_allowed(const PortDescription& port, const Config& config);
/// Those that are sound and allowed, as many as an offer holds. Throws `Errc::unreachable` if there is none.
std::vector<PortDescription> usable_ports(std::span<const PortDescription> ports, const Config& config);
/// Each problem once, after the names of the ports that have it.
std::string problems_text(std::span<const PortDescription> ports);
bool is_efa(const PortDescription& port);

/// What a side says of its ports. A zero is `auto`.
struct PortOffer {
  static constexpr std::size_t max_ports = 32;
  std::array<PortAddress, max_ports> ports{};
  std::uint16_t count = 0;
  std::uint16_t paths = 0;
  std::uint16_t max_rails = 0;
  std::uint16_t unused = 0;
  Site home{};  ///< Of the thread that made the offer, for memory whose site is not known.
};

/// "2.5 Gb/s".
std::string speed_text(const PortDescription& port);
/// One line for `weft info`.
std::string port_text(const PortDescription& port, const HintTable& hints, const Config& config);

}  // namespace weft::detail::verbs

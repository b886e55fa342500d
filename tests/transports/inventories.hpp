// Real machines as sysfs shows them, written from their public descriptions. The bridges' own numbers are made up.
#pragma once

#include "described_ports.hpp"
#include "engine/support/text.hpp"
#include "scratch_sysfs.hpp"
#include "transports/verbs/rails.hpp"
#include "transports/verbs/survey.hpp"

namespace weft::detail::verbs {

/// A host with two sockets, each of which is a NUMA node. `number` tells its addresses from those of its like.
class Inventory {
 public:
  explicit Inventory(int host_number) : number(host_number) {
    sysfs.write("devices/system/node/online", "0-1\n");
    for (const int node : {0, 1}) add_node(node, node);
    sysfs.write("proc/sys/kernel/osrelease", "6.8.0-45-generic\n");
  }

  void add_node(int node, int socket) {
    sysfs.write(concat("devices/system/node/node", node, "/cpulist"), concat(56 * node, "-", 56 * node + 55, "\n"));
    sysfs.write(concat("devices/system/cpu/cpu", 56 * node, "/topology/physical_package_id"), concat(socket, "\n"));
  }

  /// The way down from a root complex, through a root port and the buses of each bridge after it.
  static std::string pci_path(unsigned domain, std::initializer_list<unsigned> buses, unsigned slot = 0) {
    std::array<char, 16> part{};
    std::snprintf(part.data(), part.size(), "pci%04x:%02x", domain, *buses.begin());
    std::string path = part.data();
    std::size_t depth = 0;
    for (const unsigned bus : buses) {
      // The outer switch has a downstream port for each slot.
      std::snprintf(part.data(), part.size(), "/%04x:%02x:%02x.0", domain, bus, depth++ == 2 ? slot : 0);
      path += part.data();
    }
    return path;
  }

  void add_gpu(const std::string& path, int node) {
    sysfs.add_pci(path, node, "0x10de", "0x2330");
    sysfs.link("bus/pci/drivers/nvidia/" + path.substr(path.rfind('/') + 1), path);
    sysfs.write("module/nvidia/taint", "OE\n");
  }

  PortFacts& add_infiniband(const std::string& name, const std::string& path, int node, int gbps) {
    return add_card(active_port(name, Fabric::infiniband, concat("fe80::", number, ":", facts.size())), path, node,
                    gbps);
  }

  /// Its address is `subnet`.`number`/24.
  PortFacts& add_roce(const std::string& name, const std::string& path, int node, int gbps, const std::string& subnet) {
    const std::string ip = concat(subnet, ".", number), interface = concat("eth", interfaces.size());
    interfaces.push_back({interface, resolve_at_once({ip}).at(0), resolve_at_once({"255.255.255.0"}).at(0)});
    PortFacts port = active_port(name, Fabric::roce_v2, ip);
    port.gids[0].interface = interface;
    return add_card(port, path, node, gbps);
  }

  PortFacts& add_card(const PortFacts& port, const std::string& path, int node, int gbps,
                      std::string_view vendor = "0x15b3", std::string_view device = "0x1021") {
    sysfs.add_pci(path, node, vendor, device);
    sysfs.add_rdma(port.device, path, concat(gbps, " Gb/sec (4X NDR)\n"));
    return facts.emplace_back(port);
  }

  PortFacts& card(const std::string& name) { return *std::ranges::find(facts, name, &PortFacts::device); }

  [[nodiscard]] std::vector<PortDescription> ports() const {
    std::vector<PortDescription> all;
    all.reserve(facts.size());
    for (const PortFacts& each : facts) all.push_back(describe_port(each, interfaces, config, sysfs.path()));
    return all;
  }
  [[nodiscard]] PortOffer offer() const {
    return offer_of(usable_ports(ports(), config), config, list_gpus_in(sysfs.path()));
  }
  [[nodiscard]] Site gpu(std::size_t index) const { return list_gpus_in(sysfs.path()).at(index).site; }
  [[nodiscard]] Site node(int index) const { return site_of({index, {}}, sysfs.path()); }
  [[nodiscard]] TransportSurvey survey() const {
    return survey_ports(ports(), load_hints(""), config, {locked_memory_limit, sysfs.path(), sysfs.path() + "/proc"});
  }

  int number;
  test::ScratchSysfs sysfs;
  std::vector<PortFacts> facts;
  std::vector<Interface> interfaces;
  Config config;
  std::optional<std::uint64_t> locked_memory_limit;
};

/// By the DGX H100's user guide and `nvidia-smi topo -m` on one: each GPU is two switches from its own ConnectX-7, and
/// each socket also has a storage card with two ports. With RoCE, each of a host's rails is a routed subnet of its own.
struct DgxH100 : Inventory {
  static constexpr std::array<unsigned, 8> buses{0x18, 0x40, 0x4f, 0x5e, 0x9a, 0xc0, 0xce, 0xdc};
  static constexpr std::array<int, 8> card_numbers{0, 3, 4, 5, 6, 9, 10, 11};

  static std::string card_of(std::size_t index) { return concat("mlx5_", card_numbers.at(index)); }
  static std::string path_of_card(std::size_t index) {
    const unsigned bus = buses.at(index);
    return pci_path(0, {bus - 3, bus - 2, bus - 1, bus});
  }

  explicit DgxH100(int host_number, Fabric fabric = Fabric::infiniband) : Inventory(host_number) {
    for (std::size_t index = 0; index < buses.size(); ++index) {
      const unsigned bus = buses[index];
      const int socket = index < 4 ? 0 : 1;
      add_gpu(pci_path(0, {bus - 3, bus - 2, bus - 1, bus + 1, bus + 2, bus + 3}, 2), socket);
      if (fabric == Fabric::infiniband) {
        add_infiniband(card_of(index), path_of_card(index), socket, 400);
      } else {
        add_roce(card_of(index), path_of_card(index), socket, 400, concat("10.", index, ".", number));
      }
      if (index % 4 != 0) continue;
      std::string storage = pci_path(0, {bus + 0x10, bus + 0x11});
      add_roce(concat("mlx5_", card_numbers[index] + 1), storage, socket, 100, concat("172.16.", index));
      storage.back() = '1';
      add_roce(concat("mlx5_", card_numbers[index] + 2), storage, socket, 100, concat("172.17.", index));
    }
  }
};

/// By rdma-core's `rdma_topo` and the captures in NVIDIA's k8s-test-infra: each ConnectX-8 has a PCI domain to itself,
/// and a second function, for Data Direct, beside a GPU in another. The first card is the second GPU's.
struct Gb300Tray : Inventory {
  static std::string path_of_gpu(unsigned domain) { return pci_path(domain, {0, 1, 2, 4, 5, 6}, 1); }

  explicit Gb300Tray(int host_number) : Inventory(host_number) {
    for (const auto& [domain, gpu_domain] : {std::pair{0x0U, 0x9U}, {0x2, 0x8}, {0x10, 0x19}, {0x12, 0x18}}) {
      const int socket = domain < 0x10 ? 0 : 1;
      const std::string direct = pci_path(gpu_domain, {0, 1, 2, 3});
      add_gpu(path_of_gpu(gpu_domain), socket);
      sysfs.add_pci(direct, socket, "0x15b3", "0x2100");
      for (const std::string& path : {direct, path_of_gpu(gpu_domain)})
        sysfs.link("devices/" + path + "/iommu_group", concat("iommu_groups/", gpu_domain));
      add_infiniband(concat("mlx5_", facts.size()), pci_path(domain, {0, 1, 2, 3}), socket, 800).direct_path =
          "/devices/" + direct;
    }
    add_roce("mlx5_4", pci_path(0x16, {0, 1}), 1, 200, "172.16.0");  // The BlueField-3.
  }
};

/// By aws-ofi-nccl's topology of a p5.48xlarge: each GPU shares a switch with four EFA devices of 100 Gb/s.
struct AwsP5 : Inventory {
  explicit AwsP5(int host_number) : Inventory(host_number) {
    for (unsigned index = 0; index < 8; ++index) {
      const unsigned bus = 79 + 17 * index;
      const int socket = index < 4 ? 0 : 1;
      add_gpu(pci_path(0, {bus - 3, bus - 2, bus - 1, bus + 4}, 4), socket);
      for (unsigned slot = 0; slot < 4; ++slot) {
        PortFacts port;
        port.device = concat("rdmap", bus + slot, "s0");
        port.obstacle = "it cannot make a queue pair: Operation not supported";
        add_card(port, pci_path(0, {bus - 3, bus - 2, bus - 1, bus + slot}, slot), socket, 100, "0x1d0f", "0xefa1");
      }
    }
  }
};

/// A 25G front-end card on the subnet that all hosts share, and a routed 400G card on each socket.
struct StorageServer : Inventory {
  explicit StorageServer(int host_number) : Inventory(host_number) {
    add_roce("mlx5_0", pci_path(0, {0x16, 0x17}), 0, 25, "192.0.2");
    add_roce("mlx5_1", pci_path(0, {0x37, 0x38}), 0, 400, concat("10.1.", number));
    add_roce("mlx5_2", pci_path(0, {0xb7, 0xb8}), 1, 400, concat("10.2.", number));
  }
};

/// On a DGX H100 with RoCE. sysfs shows all the host's GPUs, and verbs one virtual function, of that GPU's card.
struct Pod : DgxH100 {
  Pod(int host_number, std::size_t gpu_index, const std::string& name) : DgxH100(host_number) {
    facts.clear();
    std::filesystem::remove_all(sysfs.path() + "/class");
    std::string function = path_of_card(gpu_index);
    function.back() = '3';
    add_roce(name, function, gpu_index < 4 ? 0 : 1, 400, concat("10.", gpu_index, ".", number));
  }
};

}  // namespace weft::detail::verbs

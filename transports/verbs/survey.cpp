// The checks follow the manuals of GPUDirect RDMA and of NCCL, and rdma-core's `rdma_topo`.
#include "transports/verbs/survey.hpp"

#include <algorithm>
#include <cstdlib>

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"
#include "transports/topology/sysfs.hpp"
#include "transports/verbs/rails.hpp"

namespace weft::detail::verbs {
namespace {

std::string last_part(const std::string& path) { return path.substr(path.rfind('/') + 1); }

const char* closeness_text(Closeness how) {
  constexpr std::array texts{"on its PCIe switch", "behind its PCIe switches", "on its root complex",
                             "on its NUMA node",   "at an unknown distance",   "on another node of its socket",
                             "on another socket"};
  return texts.at(static_cast<std::size_t>(how));
}

/// Whether a bridge's Access Control Services send a device's requests and completions for its neighbour up to the
/// processor. Nothing if that cannot be told: Linux shows only root more than 64 bytes of `config`.
std::optional<bool> redirects_peer_traffic(const std::string& bridge) {
  constexpr std::size_t first_capability = 0x100, whole = 0x1000, control = 6;
  constexpr unsigned acs = 0x000d, redirects = 0b1100;
  const std::string config = read_file(bridge + "/config", whole).value_or("");
  if (config.size() < first_capability) return std::nullopt;
  const auto word = [&](std::size_t at) {
    return static_cast<unsigned>(static_cast<std::uint8_t>(config[at]) | static_cast<std::uint8_t>(config[at + 1])
                                                                             << 8);
  };
  std::size_t at = first_capability;
  for (std::size_t seen = 0; seen < whole / 4 && at >= first_capability && at + 8 <= config.size(); ++seen) {
    if (word(at) == acs) return (word(at + control) & redirects) != 0;
    at = word(at + 2) >> 4U & ~3U;
  }
  return false;
}

class Surveyor {
 public:
  Surveyor(std::span<const PortDescription> ports, const Config& config, const HostFacts& host,
           std::vector<std::string>& lines)
      : ports_(ports), host_(host), lines_(lines), offer_(offer_of(ports, config, gpus_)) {}

  /// Shows what a transfer would take to the same place in a peer like this host.
  void show_choices() {
    const RailMap map{offer_, offer_, true, true};
    bool has_nodes = false;
    for (const std::string& name : names_in(host_.sysfs + "/devices/system/node")) {
      const auto node = name.starts_with("node") ? leading_number(name.substr(4)) : std::nullopt;
      const Site site = node ? site_of({static_cast<int>(*node), {}}, host_.sysfs) : Site{};
      if (site.socket == 0) continue;
      show_choice(concat("memory on NUMA node ", *node), site, map);
      has_nodes = true;
    }
    if (!has_nodes) show_choice("host memory", {}, map);
    for (const ListedGpu& gpu : gpus_)
      show_choice(concat(name_of(gpu), " at ", last_part(gpu.pci_path)), gpu.site, map);
  }

  void show_problems() {
    if (host_.locked_memory_limit) {
      report(concat("without CAP_IPC_LOCK only ", size_text(*host_.locked_memory_limit),
                    " can be locked, and memory beyond that is copied"),
             "`ulimit -l unlimited`, LimitMEMLOCK=infinity for a service, or `--ulimit memlock=-1` for a container");
    }
    check_mtu();
    check_pci_links();
    check_nodes();
    check_arp();
    if (gpus_.empty()) return;
    check_peer_memory();
    check_bars();
    check_data_direct();
    check_switches();
  }

 private:
  using Names = std::vector<std::string>;

  static std::string name_of(const ListedGpu& gpu) { return concat("GPU ", gpu.site.gpu - 1); }
  static void add_once(Names& names, const std::string& name) {
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  [[nodiscard]] std::string folder_of(const std::string& pci_path) const {
    return host_.sysfs + "/devices/" + pci_path;
  }
  [[nodiscard]] std::string read(const std::string& pci_path, const char* file) const {
    return pci_path.empty() ? "" : first_line(folder_of(pci_path) + '/' + file);
  }

  void report(const std::string& problem, const std::string& fix) {
    lines_.push_back("problem: " + problem);
    lines_.push_back("fix: " + fix);
  }
  void report(const Names& culprits, const char* problem, const char* fix) {
    if (!culprits.empty()) report(concat(joined(culprits), ": ", problem), fix);
  }

  void show_choice(const std::string& memory, Site site, const RailMap& map) {
    const RailRanking ranking = map.rank(site, site);
    Names used, spares;
    for (const std::uint16_t rail : ranking.order) {
      if (!map.rails()[rail].is_straight) continue;
      const PortDescription& port = ports_[map.rails()[rail].local];
      if (used.size() == ranking.used) {
        spares.push_back(port.name());
        continue;
      }
      Names reasons{closeness_text(closeness(site, port.address.site_for(site)))};
      if (site.gpu != 0 && !port.direct_path.empty()) reasons[0] += " by Data Direct";
      if (port.address.link_gbps != 0) reasons.push_back(speed_text(port));
      used.push_back(concat(port.name(), " (", joined(reasons), ")"));
    }
    lines_.push_back(concat(memory, " uses ", joined(used), spares.empty() ? "" : "; spares: ", joined(spares)));
  }

  void check_mtu() {
    Names roce, infiniband;
    for (const PortDescription& port : ports_) {
      if (port.address.mtu < largest_mtu)
        (port.address.fabric == Fabric::infiniband ? infiniband : roce).push_back(port.name());
    }
    report(roce, "the MTU is below 4096, so headers take more of the link",
           "`ip link set INTERFACE mtu 4200` or more, on all hosts, once the switches carry such frames");
    report(infiniband, "the MTU is below 4096, so headers take more of the link",
           "raise the MTU of the switches' ports, in the subnet manager");
  }

  void check_pci_links() {
    Names narrow;
    for (const PortDescription& port : ports_) {
      // With Data Direct the link to the processor is meant to be slower than the port.
      if (!port.direct_path.empty()) continue;
      const unsigned speed = leading_number(read(port.pci_path, "current_link_speed")).value_or(0);
      const unsigned width = leading_number(read(port.pci_path, "current_link_width")).value_or(0);
      if (speed * width != 0 && speed * width < port.device.link_gbps)
        narrow.push_back(concat(port.name(), " (", speed, " GT/s x", width, ")"));
    }
    report(narrow, "the PCIe link is slower than the port",
           "reseat the card, or move it to a wider or newer slot. `lspci -vv` shows LnkCap and LnkSta");
  }

  void check_nodes() {
    if (first_line(host_.sysfs + "/devices/system/node/online").find_first_of(",-") == std::string::npos) return;
    Names lost;
    for (const PortDescription& port : ports_) {
      if (port.numa_node < 0 && !port.pci_path.empty()) lost.push_back(port.name());
    }
    report(lost, "the NUMA node is unknown, so memory may get a far card",
           "update the firmware or the virtual machine's topology, or write the node into the device's numa_node in "
           "sysfs");
  }

  /// By default Linux answers ARP for any of its addresses on any interface, so a peer's packets may reach the wrong
  /// card.
  void check_arp() {
    const auto ignores = [&](const std::string& interface) {
      return first_line(concat(host_.proc, "/sys/net/ipv4/conf/", interface, "/arp_ignore")) != "0";
    };
    Names confused;
    for (const PortDescription& port : ports_) {
      const auto is_neighbour = [&](const PortDescription& other) {
        return other.interface != port.interface && is_on_one_subnet(port.address, other.address);
      };
      if (kind_of(port.address.gid) == GidKind::ipv4 && std::ranges::any_of(ports_, is_neighbour) &&
          !ignores(port.interface) && !ignores("all")) {
        confused.push_back(port.interface);
      }
    }
    report(confused, "they share a subnet and answer ARP for each other, so a rail may reach the wrong card",
           "`sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`, or give each its own subnet");
  }

  void check_peer_memory() {
    const Names modules = names_in(host_.sysfs + "/module");
    if (std::ranges::any_of(modules,
                            [](const auto& name) { return name == "nvidia_peermem" || name == "nv_peer_mem"; }))
      return;
    const std::string release = first_line(host_.proc + "/sys/kernel/osrelease");
    const std::pair version{leading_number(release).value_or(UINT32_MAX),
                            leading_number(release.substr(release.find('.') + 1)).value_or(0)};
    const char* lack = nullptr;
    if (version < std::pair{5U, 12U}) lack = "Linux is older than 5.12";
    if (first_line(host_.sysfs + "/module/nvidia/taint").find('P') != std::string::npos)
      lack = "NVIDIA's kernel module is the proprietary one";
    if (lack == nullptr) return;
    report(
        concat(
            "no card reaches GPU memory, so it is staged: nvidia-peermem is not loaded, and there is no dma-buf, as ",
            lack),
        "install NVIDIA's open kernel module on Linux 5.12 or newer, or with DOCA-OFED run `modprobe nvidia-peermem`");
  }

  void check_bars() {
    Names small;
    for (const ListedGpu& gpu : gpus_) {
      // A line for each resource: its first address, its last, and flags. The window on GPU memory is the largest.
      const Names words = words_in(read_file(folder_of(gpu.pci_path) + "/resource", 4 * kib).value_or(""));
      std::uint64_t largest = 0;
      for (std::size_t at = 0; at + 1 < words.size(); at += 3) {
        largest = std::max<std::uint64_t>(
            largest, std::strtoull(words[at + 1].c_str(), nullptr, 16) - std::strtoull(words[at].c_str(), nullptr, 16));
      }
      if (largest != 0 && largest < 1024 * mib)
        small.push_back(concat(name_of(gpu), " (", size_text(largest + 1), ")"));
    }
    report(small, "BAR1 is small, and cards reach no more GPU memory at once than it holds",
           "turn on Above 4G Decoding and Resizable BAR in the firmware. `nvidia-smi -q -d MEMORY` shows BAR1");
  }

  void check_data_direct() {
    const auto group_of = [&](const std::string& pci_path) {
      std::error_code ignored;
      return std::filesystem::read_symlink(folder_of(pci_path) + "/iommu_group", ignored).filename();
    };
    Names apart;
    bool is_used = false;
    for (const PortDescription& port : ports_) {
      is_used |= !port.direct_path.empty();
      for (const ListedGpu& gpu : gpus_) {
        if (!port.direct_path.empty() && closeness(gpu.site, port.address.gpu_site) <= Closeness::pci_switches &&
            group_of(port.direct_path) != group_of(gpu.pci_path)) {
          add_once(apart, name_of(gpu));
        }
      }
    }
    report(apart,
           "the GPU and its card's Data Direct function are in different IOMMU groups, which the GPU's driver refuses",
           "run rdma-core's `rdma_topo write-grub-acs`, and reboot. `rdma_topo check` confirms it");
    if (is_used) return;
    Names idle;
    const std::string devices = host_.sysfs + "/bus/pci/devices/";
    for (const std::string& name : names_in(devices)) {
      if (first_line(devices + name + "/device") == "0x2100" && first_line(devices + name + "/vendor") == "0x15b3")
        idle.push_back(name);
    }
    report(
        idle, "no port uses these Data Direct functions, so GPU memory goes by the processor's slower link",
        "install an rdma-core whose libmlx5 has mlx5dv_get_data_direct_sysfs_path, in the container too, and a kernel "
        "whose mlx5_ib drives them");
  }

  /// The way between each GPU and the cards behind its switches. Data Direct needs ACS and the IOMMU, and is left out.
  void check_switches() {
    Names redirecting, translated;
    bool is_hidden = false;
    for (const ListedGpu& gpu : gpus_) {
      for (const PortDescription& port : ports_) {
        if (!port.direct_path.empty() || closeness(gpu.site, port.address.site) > Closeness::pci_switches) continue;
        if (read(port.pci_path, "iommu_group/type").starts_with("DMA")) add_once(translated, port.name());
        for (const auto& [from, to] : {std::pair{gpu.pci_path, port.pci_path}, {port.pci_path, gpu.pci_path}}) {
          for (std::filesystem::path bridge = std::filesystem::path(from).parent_path();
               !bridge.empty() && !to.starts_with(bridge.native() + '/'); bridge = bridge.parent_path()) {
            const std::optional<bool> redirects = redirects_peer_traffic(folder_of(bridge));
            is_hidden |= !redirects;
            if (redirects.value_or(false)) add_once(redirecting, bridge.filename());
          }
        }
      }
    }
    report(redirecting, "ACS on these bridges sends the traffic between a GPU and its card through the processor",
           "turn ACS off in the firmware, or with `setpci -s BRIDGE ECAP_ACS+0x6.w=0000` after each boot. A virtual "
           "machine needs ACS, so turn on the card's ATS there");
    report(translated,
           "the IOMMU translates the card's addresses, which slows or breaks its access to the GPU beside it",
           "boot with `iommu=pt`");
    if (is_hidden) lines_.emplace_back("ACS between the GPUs and their cards is not checked: run `weft info` as root");
  }

  std::span<const PortDescription> ports_;
  const HostFacts& host_;
  std::vector<std::string>& lines_;
  std::vector<ListedGpu> gpus_ = list_gpus_in(host_.sysfs);
  PortOffer offer_;
};

}  // namespace

TransportSurvey survey_ports(std::span<const PortDescription> ports, const HintTable& hints, const Config& config,
                             const HostFacts& host) {
  TransportSurvey survey;
  if (!ports.empty() && std::ranges::all_of(ports, is_efa)) {
    survey.details = {problems_text(ports),
                      "fix: install libfabric with its efa provider, unless `fabric` is usable already"};
    return survey;
  }
  for (const PortDescription& port : ports) survey.details.push_back(port_text(port, hints, config));
  const Result<std::vector<PortDescription>> usable = attempt([&] { return usable_ports(ports, config); });
  survey.is_usable = static_cast<bool>(usable);
  if (usable) {
    Surveyor surveyor{*usable, config, host, survey.details};
    surveyor.show_choices();
    surveyor.show_problems();
  } else {
    const bool has_sound_port = std::ranges::any_of(ports, &std::string::empty, &PortDescription::problem);
    survey.details.emplace_back(has_sound_port
                                    ? "fix: name an active port in WEFT_NET_DEVICES, or unset that"
                                    : "fix: mend one port as its line says. `ibv_devinfo` shows their state");
  }
  return survey;
}

}  // namespace weft::detail::verbs

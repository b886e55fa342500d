// Finding libfabric, starting it without its hooks, and saying what Weft needs of a provider.
#include "transports/fabric/library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "engine/settings/words.hpp"
#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"
#include "transports/fabric/imports.hpp"

namespace weft::detail::fabric {
namespace {

using Info = std::unique_ptr<fi_info, decltype(&fi_freeinfo)>;

// NOLINTBEGIN(concurrency-mt-unsafe): libfabric takes these settings only from the environment, and reads them once.
/// The cache of registrations hooks malloc and mmap, and keeps memory open that Weft has closed. With
/// process_vm_writev, a stopped peer could fill a buffer long after its operation was given up.
void start_without_hooks(const Library& library) {
  constexpr std::array<std::pair<const char*, const char*>, 3> defaults{
      {{"FI_MR_CACHE_MONITOR", "disabled"}, {"FI_MR_CACHE_MAX_COUNT", "0"}, {"FI_SHM_DISABLE_CMA", "1"}}};
  std::vector<const char*> added;
  for (const auto& [name, value] : defaults) {
    if (std::getenv(name) == nullptr && ::setenv(name, value, 0) == 0) added.push_back(name);
  }
  fi_info* providers = nullptr;
  if (library.get_info(library.version, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &providers) == 0)
    library.free_info(providers);
  for (const char* name : added) ::unsetenv(name);
}
// NOLINTEND(concurrency-mt-unsafe)

Library load_library() {
  const SignalKeeper keeper;
  void* handle = nullptr;
  std::string why;
  for (const char* folder : {"", "/opt/amazon/efa/lib/", "/opt/amazon/efa/lib64/"}) {
    if (handle == nullptr) handle = ::dlopen(concat(folder, "libfabric.so.1").c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr && why.empty()) why = ::dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread.
  }
  if (handle == nullptr) make_error(Errc::unreachable, "libfabric cannot be loaded (", why, ")").raise();
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(handle, name));
    if (function == nullptr) make_error(Errc::unreachable, "libfabric.so.1 lacks ", name).raise();
  };
  Library library;
  library.handle = handle;
  decltype(&fi_version) version = nullptr;
  find(version, "fi_version");
  find(library.get_info, "fi_getinfo");
  find(library.copy_info, "fi_dupinfo");
  find(library.free_info, "fi_freeinfo");
  find(library.open_fabric, "fi_fabric");
  find(library.describe, "fi_strerror");
  if (version() < FI_VERSION(1, 17)) make_error(Errc::unreachable, "libfabric is older than 1.17").raise();
  // 1.18 has EFA use its card's RDMA, and 1.20 brings dma-buf.
  library.version = std::min<std::uint32_t>(version(), FI_VERSION(1, 20));
  start_without_hooks(library);
  return library;
}

/// Null if the provider has no such device.
Info ask_provider(const std::string& provider, std::uint64_t capabilities, int mr_mode) {
  const Library& library = Library::get();
  const Info hints{library.copy_info(nullptr), library.free_info};
  if (!hints) throw std::bad_alloc{};
  hints->fabric_attr->prov_name = ::strdup(provider.c_str());
  hints->ep_attr->type = FI_EP_RDM;
  hints->caps = FI_MSG | FI_RMA | capabilities;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_ENDPOINT | FI_MR_HMEM | mr_mode;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->control_progress = hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  // Slingshot carries data beside a write only as an experiment, and with keys that it chooses itself.
  if (provider != "cxi") hints->domain_attr->cq_data_size = sizeof(std::uint32_t);
  fi_info* found = nullptr;
  const int status = library.get_info(library.version, nullptr, nullptr, 0, hints.get(), &found);
  return {status == 0 ? found : nullptr, library.free_info};
}

Device device_of(const fi_info& info, const std::string& provider) {
  const Library& library = Library::get();
  Device device{info.domain_attr->name, provider, {}, {library.copy_info(&info), library.free_info}};
  if (!device.info) throw std::bad_alloc{};
  device.info->tx_attr->op_flags = 0;  // Each request says how far it must have come.
  if (device.name.ends_with("-rdm")) device.name.resize(device.name.size() - 4);
  if (info.nic != nullptr && info.nic->bus_attr != nullptr && info.nic->bus_attr->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = info.nic->bus_attr->attr.pci;
    std::array<char, 20> address{};
    static_cast<void>(std::snprintf(address.data(), address.size(), "%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id,
                                    pci.device_id, pci.function_id));
    device.site = site_of(place_of_pci(address.data()));
  }
  return device;
}

}  // namespace

const Library& Library::get() { return made_once(load_library); }

std::string provider_of_cards() {
  std::error_code ignored;
  if (::access("/sys/class/cxi/cxi0", F_OK) == 0) return "cxi";
  // The driver may be loaded on an instance that has no card.
  for (std::filesystem::directory_iterator entry{"/sys/bus/pci/drivers/efa", ignored}, end; entry != end;
       entry.increment(ignored)) {
    if (entry->path().filename().string().find(':') != std::string::npos) return "efa";
  }
  return {};
}

std::vector<Device> find_devices(const std::string& provider, bool wants_gpus) {
  const SignalKeeper keeper;
  if (!drives_cards(provider)) {
    made_once([] {
      make_imports_close_on_exec(Library::get().handle);
      return true;
    });
  }
  std::vector<Device> devices;
  for (const std::uint64_t capabilities : {wants_gpus ? std::uint64_t{FI_HMEM} : 0, std::uint64_t{0}}) {
    // Keys that Weft draws are hard to guess, and do not come again.
    for (const int mr_mode : {0, FI_MR_PROV_KEY | FI_MR_VIRT_ADDR}) {
      const Info all = ask_provider(provider, capabilities, mr_mode);
      for (const fi_info* info = all.get(); info != nullptr; info = info->next) {
        // Packets are larger than efa-direct's messages.
        if (folded(info->fabric_attr->prov_name) != provider || info->fabric_attr->name == std::string{"efa-direct"})
          continue;
        Device device = device_of(*info, provider);
        const auto known = std::ranges::find(devices, device.name, &Device::name);
        if (known == devices.end()) {
          devices.push_back(std::move(device));
        } else if (known->info->addr_format == FI_SOCKADDR_IN6) {
          *known = std::move(device);
        }
      }
      if (!devices.empty()) return devices;
    }
  }
  make_error(Errc::unreachable, "libfabric has no provider \"", provider, "\" with a device for messages and RMA")
      .raise();
}

SignalKeeper::SignalKeeper() noexcept {
  for (std::size_t index = 0; index < signals.size(); ++index) ::sigaction(signals[index], nullptr, &before_[index]);
}

SignalKeeper::~SignalKeeper() {
  const auto is_foreign = [](const struct sigaction& action) {
    Dl_info origin{};
    if (::dladdr(reinterpret_cast<void*>(action.sa_sigaction), &origin) == 0) return false;
    return std::strstr(origin.dli_fname, "/libfabric.") != nullptr ||
           std::strstr(origin.dli_fname, "/libpsm") != nullptr ||
           std::strstr(origin.dli_fname, "/libinfinipath") != nullptr;
  };
  for (std::size_t index = 0; index < signals.size(); ++index) {
    struct sigaction now{};
    ::sigaction(signals[index], nullptr, &now);
    // Another thread may have installed one of the program's own.
    if (now.sa_sigaction != before_[index].sa_sigaction && is_foreign(now))
      ::sigaction(signals[index], &before_[index], nullptr);
  }
}

}  // namespace weft::detail::fabric

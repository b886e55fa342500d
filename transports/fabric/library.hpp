// Loading libfabric, and asking it for one provider's devices. All but five of its calls go through the objects.
#pragma once

#include <rdma/fabric.h>

#include <array>
#include <csignal>
#include <memory>
#include <vector>

#include "engine/support/system.hpp"
#include "transports/topology/site.hpp"

namespace weft::detail::fabric {

struct Library {
  /// Throws `Errc::unreachable` if there is none. It is never unloaded.
  static const Library& get();

  void* handle = nullptr;
  std::uint32_t version = 0;  ///< Of the interface that Weft asks for.
  decltype(&fi_getinfo) get_info = nullptr;
  decltype(&fi_dupinfo) copy_info = nullptr;
  decltype(&fi_freeinfo) free_info = nullptr;
  decltype(&fi_fabric) open_fabric = nullptr;
  decltype(&fi_strerror) describe = nullptr;
};

/// One card, or for a provider in software one network interface.
struct Device {
  std::string name;
  std::string provider;
  Site site;
  std::shared_ptr<fi_info> info;
};

/// The provider for this machine's cards, or empty. It does not load libfabric.
std::string provider_of_cards();
/// Never empty: it throws `Errc::unreachable` instead.
std::vector<Device> find_devices(const std::string& provider, bool wants_gpus);

/// Whether it is one for EFA or Slingshot, which pins memory. Any other is taken to be software.
inline bool drives_cards(std::string_view provider) noexcept { return provider == "efa" || provider == "cxi"; }

/// Undoes the signal handlers that libfabric and its drivers install while this lives.
class SignalKeeper : Immovable {
 public:
  SignalKeeper() noexcept;
  ~SignalKeeper();

 private:
  static constexpr std::array signals{SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};
  std::array<struct sigaction, signals.size()> before_{};
};

}  // namespace weft::detail::fabric

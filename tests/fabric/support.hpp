// The provider that this run is on, and the controls of libfabric's double.
#pragma once

#include "processes/party.hpp"
#include "support/transfer.hpp"

#include <dlfcn.h>
#include <gmock/gmock.h>

namespace weft::test {

/// Null unless libfabric has been loaded, and has that symbol.
inline void* libfabric_symbol(const char* name) {
  void* library = ::dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}
inline std::uint64_t count_of_double(const char* name) {
  return reinterpret_cast<std::uint64_t (*)()>(libfabric_symbol(name))();
}
inline void control_double(const char* name, unsigned value) {
  if (void* function = libfabric_symbol(name)) reinterpret_cast<void (*)(unsigned)>(function)(value);
}
inline bool provider_is(std::string_view name) {
  return with_fabric && std::getenv("WEFT_FABRIC_PROVIDER") == name;  // NOLINT(concurrency-mt-unsafe)
}

inline constexpr const char* why_no_provider = "no provider of libfabric is named: see ./run test-fabric";

/// `a` and `b` on the fabric, in both modes.
class FabricPair : public Pair {
 protected:
  void SetUp() override {
    if (!with_fabric) GTEST_SKIP() << why_no_provider;
    connect_unpacked();
  }
  /// Weft would otherwise time puts and reads in frames, and might prefer that.
  void connect_unpacked(Settings settings = {}) { connect(settings.set("packing", "never")); }
};

/// The same, for what only the double can do or tell.
class CardPair : public FabricPair {
 protected:
  void SetUp() override {
    FabricPair::SetUp();
    if (with_fabric && libfabric_symbol("simulated_libfabric_cut") == nullptr) GTEST_SKIP() << "this needs the double";
  }
  void TearDown() override {
    for (const std::string name : {"cut", "fail", "hold", "replies"})
      control_double(("simulated_libfabric_" + name).c_str(), 0);
  }
  /// A bit for each card that is to lose all packets.
  static void cut(unsigned cards) { control_double("simulated_libfabric_cut", cards); }
  static std::uint64_t endpoints_opened() { return count_of_double("simulated_libfabric_endpoints"); }

  static std::ptrdiff_t rails_up(const Side& side) {
    return std::ranges::count_if(side.peer.metrics().paths,
                                 [](const PathMetrics& path) { return path.up && path.name.starts_with("endpoint"); });
  }
  [[nodiscard]] bool comes_to_rails(std::ptrdiff_t count) const {
    return eventually([&] { return rails_up(*a) == count && rails_up(*b) == count; });
  }
};

}  // namespace weft::test

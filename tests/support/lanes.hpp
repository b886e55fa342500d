// Which lanes the suites run on, and at what scale.
//
// `./run test-rdma` adds verbs by setting TEST_VERBS to `card`, or to `emulated` in the guests of tools/soft-roce.
// Those run some thirty times slower than a real machine, so the larger cases shrink there.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

namespace weft::test {

inline const std::string_view verbs_variable = [] {
  const char* value = std::getenv("TEST_VERBS");  // NOLINT(concurrency-mt-unsafe): it is read before main.
  return value == nullptr ? "" : value;
}();
inline const bool with_verbs = !verbs_variable.empty();
inline const bool emulated = verbs_variable == "emulated";

/// `lanes`, and verbs if this run has it.
inline std::vector<std::string> and_verbs(std::vector<std::string> lanes = {}) {
  if (with_verbs) lanes.emplace_back("verbs");
  return lanes;
}

/// `./run test-fabric` names a provider.
inline const bool with_fabric = std::getenv("WEFT_FABRIC_PROVIDER") != nullptr;  // NOLINT(concurrency-mt-unsafe)

inline std::vector<std::string> all_lanes() {
  return with_fabric ? and_verbs({"shm", "tcp", "fabric"}) : and_verbs({"shm", "tcp"});
}

/// The route of data that is packed into frames, as metrics name it.
inline std::string frames_route(const std::string& lane) { return lane == "shm" ? "shm ring" : lane + " frames"; }

/// The largest eager payload on verbs, whose frames are far smaller than those of the other lanes.
inline constexpr std::size_t verbs_eager_limit = 12 * std::size_t{1024};

}  // namespace weft::test

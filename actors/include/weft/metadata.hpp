// What one worker tells another in a single blob, so that it can connect and reach its memory.
#pragma once

#include <weft/memory.hpp>

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weft {

/// Keys of regions or grants, each under a name of the caller's choice, of up to 4,096 bytes, and none twice.
using NamedKeys = std::vector<std::pair<std::string, Key>>;

/// A blob from `Worker::metadata`, as `Context::import_metadata` has opened it.
class Metadata {
 public:
  /// No blob is longer.
  static constexpr std::size_t max_size = std::size_t{64} << 20U;

  std::string name;                                           ///< The worker's.
  std::string address;                                        ///< Its `host:port`.
  std::vector<std::pair<std::string, RemoteRegion>> regions;  ///< In the order that their keys were given.
  std::vector<std::byte> data;

  /// Throws `Errc::invalid_argument` if there is none of that name.
  [[nodiscard]] const RemoteRegion& region(std::string_view region_name) const;

 private:
  friend detail::Internals;
  std::array<std::uint64_t, 2> context_{};
  std::map<std::string, std::size_t, std::less<>> places_;  // In `regions`.
};

}  // namespace weft

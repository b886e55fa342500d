// Faults on the two links between the guests of tools/soft-roce. Nothing here touches any other machine's network.
#pragma once

#include <cstdint>
#include <string>

namespace weft::test {

inline constexpr int rig_rails = 2;

/// Whether this is one of the guests.
bool is_in_rig();
/// The other guest's address on a rail.
std::string other_guest(int rail);
/// As in `PathMetrics::rail`.
inline std::string rig_rail_name(int rail) { return "rxe" + std::to_string(rail) + ":1"; }

enum class Fault : std::uint8_t {
  link_down,
  silent,  ///< All packets that arrive are dropped, and neither end is told.
  choked,  ///< The next 64 KiB leave, and the rest wait in the interface's queue. Mending it drops them.
  deaf,    ///< RDMA packets that arrive are dropped, and tcp goes on.
};

/// Begins or mends a fault at this guest's end of a rail, unless that is so already. Throws outside the rig.
void set_fault(Fault fault, int rail, bool is_on);
void mend_all_faults();

/// The bytes that this guest's end of a rail has sent and received.
std::uint64_t traffic_on(int rail);

}  // namespace weft::test

// One end of a connection between this process and its child.
#pragma once

#include <weft/weft.hpp>

#include <optional>

#include "support/figures.hpp"
#include "support/payload.hpp"

namespace weft::bench {

struct Setup {
  bool is_tcp = false;
  bool is_heap = false;
  std::size_t size = sizeof(std::uint64_t);  ///< Of each side's region.
};

struct Side {
  Side(const Setup& setup, const WorkerOptions& options);

  Context context;
  std::optional<HeapMemory> heap;
  Region region;
  Worker worker;
  Endpoint peer;
  Endpoint other;  ///< A second connection, which the library treats as another peer.
  RemoteRegion remote;
};

inline const WorkerOptions polling_inline{.mode = Mode::inline_progress, .spin = std::chrono::nanoseconds::max()};

/// Makes the child's side.
void start_far_side(const Setup& setup, const WorkerOptions& options);
/// That side, for code that runs in the child.
Side& far_side();
/// Connects a side in this process to it.
void connect(Side& near);
void connect_other(Side& near);
std::string far_address();

}  // namespace weft::bench

// Two counts that exclude each other. All accesses are sequentially consistent: each side adds to its own count and
// then reads the other's, so at least one of them sees the other.
#include "device/cuda/detour.hpp"

#include <thread>

#include "device/cuda/device.hpp"

namespace weft::detail::cuda {
namespace {
constinit std::atomic<unsigned> detours{0}, primary_turns{0};
}  // namespace

PrimaryTurn::PrimaryTurn() noexcept : is_granted_(detours == 0) {
  if (!is_granted_) return;
  ++primary_turns;
  is_granted_ = detours == 0;
  if (!is_granted_) --primary_turns;
}

PrimaryTurn::~PrimaryTurn() {
  if (is_granted_) --primary_turns;
}

Detour::Detour(Device& device) {
  DriverThread::unmapping().await_idle();
  device.load_auxiliary_kernels();
  ++detours;
  while (primary_turns != 0) std::this_thread::yield();
}

Detour::~Detour() { --detours; }

}  // namespace weft::detail::cuda

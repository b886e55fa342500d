// The checker on host memory, over every lane.
#include "checker/processes/process_stage.hpp"
#include "processes/party.hpp"

namespace weft::checker {
namespace {

using MemoryChecker = test::Processes;

std::unique_ptr<test::Child> spawn_on_host() {
  return std::make_unique<test::Child>([](const test::Channel& parent) { play_parts(parent); });
}

TEST_P(MemoryChecker, APoolOnTheHeapHoldsOnlyWhatItMay) {
  check_processes(lane(), real_scale({MemoryKind::heap}, {MemoryKind::heap, MemoryKind::allocated}), spawn_on_host);
}

TEST_P(MemoryChecker, AnAllocatedPoolHoldsOnlyWhatItMay) {
  check_processes(lane(), real_scale({MemoryKind::allocated}, {MemoryKind::heap, MemoryKind::allocated}),
                  spawn_on_host);
}

WEFT_ON_EVERY_LANE(MemoryChecker);

}  // namespace
}  // namespace weft::checker

// The scale benchmark. Freed memory stays resident, so each part gets new processes.
#include "scale/scale.hpp"

#include <sys/resource.h>

#include <iostream>

#include "support/child.hpp"
#include "support/cpus.hpp"

namespace weft::bench {
namespace {

void allow_all_descriptors() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace
}  // namespace weft::bench

int main(int count, char** arguments) {
  using namespace weft::bench;
  const std::string only = count > 1 ? arguments[1] : "";
  if (count > 2 || (count == 2 && only != "crowd" && only != "flood" && only != "growth")) {
    std::cerr << "Usage: ./run scale [crowd | flood | growth]\nThe status is 1 if a figure misses its goal.\n";
    return only == "--help" || only == "-h" ? 0 : 2;
  }
  allow_all_descriptors();
  bool is_all_met = true;
  const auto run = [&](const char* name, const std::function<void()>& part) {
    if (!only.empty() && only != name) return;
    is_all_met &= run_in_new_processes("scale", [&] {
      child::call([] { pin_this_thread(Role::worker); });
      pin_this_thread(Role::caller);
      part();
    });
  };
  for (const char* lane : {"shm", "tcp"}) {
    run("crowd", [&] { crowd(lane); });
    // The middle size wastes the most of the block that holds it, and the last goes by rendezvous.
    for (const std::size_t size : {8, 2049, 256 * 1024}) run("flood", [&] { flood(lane, size); });
    run("growth", [&] { growth(lane); });
  }
  return is_all_met ? 0 : 1;
}

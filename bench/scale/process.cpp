// What the parts ask of the process that they run in.
#include "scale/scale.hpp"

#include <unistd.h>

#include <fstream>

namespace weft::bench {

double resident_kib() {
  double size = 0, pages = 0;
  std::ifstream{"/proc/self/statm"} >> size >> pages;
  verify(pages != 0, "/proc/self/statm");
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1024;
}

void drive(const Worker& worker, std::chrono::milliseconds time) {
  const auto end = std::chrono::steady_clock::now() + time;
  while (std::chrono::steady_clock::now() < end) worker.progress(std::chrono::milliseconds{20});
}

}  // namespace weft::bench

// The counts come from /proc.
#include "processes/holdings.hpp"

#include <malloc.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace weft::test {

std::ostream& operator<<(std::ostream& stream, const Holdings& held) {
  return stream << held.descriptors << " descriptors, " << held.shared_mappings << " shared mappings, " << held.threads
                << " threads";
}

Holdings holdings() {
  const auto entries = [](const char* folder) {
    return static_cast<std::size_t>(std::distance(std::filesystem::directory_iterator{folder}, {}));
  };
  // One descriptor is the listing's own.
  Holdings held{.descriptors = entries("/proc/self/fd") - 1, .threads = entries("/proc/self/task")};
  std::ifstream maps{"/proc/self/maps"};
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:") != std::string::npos || line.find("/dev/shm/") != std::string::npos)
      ++held.shared_mappings;
  }
  return held;
}

std::size_t memory_in_use() {
  ::malloc_trim(0);
  std::size_t kibibytes = 0;
  std::ifstream status{"/proc/self/status"};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("RssAnon:") || line.starts_with("RssShmem:"))
      kibibytes += std::stoul(line.substr(line.find(':') + 1));
  }
  return kibibytes * 1024;
}

std::size_t count_from(const char* variable, std::size_t usual) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): no test sets a variable.
  return value == nullptr ? usual : std::stoul(value);
}

}  // namespace weft::test

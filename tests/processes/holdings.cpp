// The counts come from /proc.
#include "processes/holdings.hpp"

#include <malloc.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace weft::test {
namespace {

std::size_t bytes_in_status(std::string_view label) {
  std::ifstream status{"/proc/self/status"};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(label)) return std::stoul(line.substr(label.size())) * 1024;
  }
  return 0;
}

}  // namespace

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

std::vector<std::span<std::byte>> mapped_regions() {
  std::vector<std::span<std::byte>> all;
  std::ifstream maps{"/proc/self/maps"};
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:weft-region") == std::string::npos) continue;
    const std::uintptr_t start = std::stoull(line, nullptr, 16);
    all.emplace_back(reinterpret_cast<std::byte*>(start),
                     std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - start);
  }
  return all;
}

std::size_t memory_in_use() {
  ::malloc_trim(0);
  return bytes_in_status("RssAnon:") + bytes_in_status("RssShmem:");
}

std::size_t heap_in_use() {
  const auto heap = ::mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

std::size_t address_space() { return bytes_in_status("VmSize:"); }

std::size_t count_from(const char* variable, std::size_t usual) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): no test sets a variable.
  return value == nullptr ? usual : std::stoul(value);
}

}  // namespace weft::test

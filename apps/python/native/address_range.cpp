// Looks a range of addresses up in the kernel's list of this process's mappings.
#include "address_range.hpp"

#include <fstream>
#include <limits>
#include <sstream>

#include "interpreter.hpp"

namespace weft::python {

bool is_writable_host_range(std::uintptr_t address, std::size_t length) {
  std::ifstream mappings{"/proc/self/maps"};
  if (!mappings) refuse(Errc::out_of_resources, "the address cannot be checked, as /proc/self/maps does not open");
  mappings.imbue(std::locale::classic());
  std::size_t covered = 0;
  bool is_writable = true;
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  char dash = 0;
  // The lines are sorted, and each begins like "7f00a000-7f00c000 rw-p".
  for (std::string rights; covered < length && mappings >> std::hex >> start >> dash >> end >> rights;) {
    mappings.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    if (end <= address + covered) continue;
    if (start > address + covered || !rights.starts_with('r')) break;
    is_writable &= rights.starts_with("rw");
    covered = end - address;
  }
  if (covered >= length) return is_writable;
  std::ostringstream message;
  message << "the " << length << " bytes at 0x" << std::hex << address << " are not all memory of this process: 0x"
          << address + covered << " is neither on a GPU nor readable. It was freed, or the length is too great.";
  refuse(Errc::invalid_argument, message.str());
}

}  // namespace weft::python

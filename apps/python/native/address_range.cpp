// Asks the kernel what this process may do with a range of addresses.
#include "address_range.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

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

bool has_writable_ends(std::span<const std::byte> bytes) {
  // The kernel ORs a word with 0, in one step, and fails where a store of our own would end the process.
  const auto is_writable = [](const std::byte& byte) {
    std::uint32_t unused = 0;
    return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, nullptr,
                   reinterpret_cast<std::uintptr_t>(&byte) & ~3UL, FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0)) >= 0 ||
           errno != EFAULT;
  };
  return bytes.empty() || (is_writable(bytes.front()) && is_writable(bytes.back()));
}

}  // namespace weft::python

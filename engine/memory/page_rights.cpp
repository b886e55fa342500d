// Asking the kernel about mappings, in the quickest way that it offers.
#include "engine/memory/page_rights.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>

#include "engine/support/newer_linux.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {
namespace {

/// Faulting this much in takes less time than opening the list of mappings.
constexpr std::size_t most_probed = 64 * kib;

struct MappedRange {
  std::uint64_t start = UINT64_MAX;
  std::uint64_t end = UINT64_MAX;
  bool is_readable = false;
  bool is_writable = false;
};

/// Looks mappings up in /proc/self/maps, at rising addresses.
class MappingList {
 public:
  explicit operator bool() const noexcept { return static_cast<bool>(file_); }

  /// The first that ends after `address`.
  MappedRange find(std::uint64_t address) {
    // The start of `struct procmap_query`, from Linux 6.11, which older headers lack.
    struct {
      std::uint64_t size, flags, address, start, end, rights;
    } query{sizeof query, 0, address, 0, 0, 0};
    if (::ioctl(file_.get(), _IOC(_IOC_READ | _IOC_WRITE, 'f', 17, 104), &query) == 0)
      return {query.start, query.end, (query.rights & 1U) != 0, (query.rights & 2U) != 0};
    MappedRange range;
    do {
      range = next_line();
    } while (range.end <= address);
    return range;
  }

 private:
  /// Each begins like "7f00a000-7f00c000 rw-p".
  MappedRange next_line() {
    while (text_.find('\n') == std::string::npos) {
      std::array<char, 4 * kib> piece{};
      const ssize_t count = TEMP_FAILURE_RETRY(::read(file_.get(), piece.data(), piece.size()));
      if (count <= 0) return {};
      text_.append(piece.data(), static_cast<std::size_t>(count));
    }
    MappedRange range;
    const char* const last = text_.data() + text_.size();
    const char* const dash = std::from_chars(text_.data(), last, range.start, 16).ptr;
    const std::string_view rights{std::from_chars(dash + 1, last, range.end, 16).ptr, last};
    range.is_readable = rights.starts_with(" r");
    range.is_writable = rights.starts_with(" rw");
    text_.erase(0, text_.find('\n') + 1);
    return range;
  }

  Fd file_{::open("/proc/self/maps", O_RDONLY | O_CLOEXEC)};
  std::string text_;
};

bool can_fault_in(std::uintptr_t first, std::uintptr_t end, Access access) noexcept {
  first -= first % system_page_size();
  const int advice = access == Access::read ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
  return ::madvise(reinterpret_cast<void*>(first), end - first, advice) == 0;
}

}  // namespace

Access page_rights(Bytes bytes, Access wanted) {
  auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t end = address + bytes.size();
  if (end < address) return Access::none;
  if (bytes.empty() || (bytes.size() <= most_probed && can_fault_in(address, end, wanted))) return wanted;
  MappingList mappings;
  if (!mappings) {  // There is no /proc, or no descriptor to spare.
    const bool is_read_only = !can_fault_in(address, end, wanted) && can_fault_in(address, end, Access::read);
    return is_read_only ? Access::read : wanted;
  }
  bool is_writable = true;
  while (address < end) {
    const MappedRange range = mappings.find(address);
    if (range.start > address || !range.is_readable) return Access::none;
    is_writable &= range.is_writable;
    address = range.end;
  }
  return is_writable ? Access::read_write : Access::read;
}

}  // namespace weft::detail

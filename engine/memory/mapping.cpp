// The system calls behind mapping.hpp.
#include "engine/memory/mapping.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cerrno>

#include "engine/memory/memory_limit.hpp"
#include "engine/memory/race_hints.hpp"
#include "engine/support/newer_linux.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// With its swap.
std::size_t machine_memory() {
  struct sysinfo machine{};
  return ::sysinfo(&machine) == 0 ? (machine.totalram + machine.totalswap) * machine.mem_unit : SIZE_MAX;
}

/// A signal undoes the whole call that it interrupts, so the steps shrink until they fit between two signals.
int reserve(int fd, std::size_t offset, std::size_t size) {
  for (std::size_t step = huge_page; size != 0;) {
    step = std::min(step, size);
    if (::fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(step)) == 0) {
      offset += step;
      size -= step;
    } else if (errno == EINTR) {
      step = std::max(step / 2, system_page_size());
    } else {
      return -1;
    }
  }
  return 0;
}

/// Private memory at an address where huge pages can be mapped whole, if it is large enough for one.
std::byte* reserve_addresses(std::size_t size, int protection) {
  const std::size_t slack = size >= huge_page ? huge_page : 0;
  void* room = ::mmap(nullptr, size + slack, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) {
    const char* remedy = errno == EAGAIN ? "After mlockall, raise the limit on locked memory (ulimit -l)." : "";
    throw_system_error(concat("map ", size_text(size)), remedy);
  }
  const std::size_t before = slack == 0 ? 0 : -reinterpret_cast<std::uintptr_t>(room) % huge_page;
  std::byte* data = static_cast<std::byte*>(room) + before;
  if (before != 0) ::munmap(room, before);
  if (before != slack) ::munmap(data + round_up(size, system_page_size()), slack - before);
  return data;
}

}  // namespace

void Mapping::Unmap::operator()(std::byte* data) const noexcept {
  hint_unmapped(data);
  ::munmap(data, size);
}

Mapping Mapping::anonymous(std::size_t size) {
  std::byte* data = reserve_addresses(size, PROT_READ | PROT_WRITE);
  ::madvise(data, size, MADV_NOHUGEPAGE);  // Or one touch would cost two megabytes.
  return {data, size};
}

Mapping Mapping::of_file(int fd, Rights rights, std::size_t most) {
  struct stat status{};
  const int seals = ::fcntl(fd, F_GET_SEALS);
  if (::fstat(fd, &status) != 0 || status.st_size <= 0 || seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    make_error(Errc::protocol_error, "the peer's shared memory is not a sealed memory file").raise();
  }
  // A hole in a file of reserved huge pages raises SIGBUS too, when none is left to fill it.
  if (struct statfs system{}; ::fstatfs(fd, &system) == 0 && system.f_type == HUGETLBFS_MAGIC)
    make_error(Errc::protocol_error, "the peer's shared memory is not a plain memory file").raise();
  const auto size = round_up(std::min(static_cast<std::size_t>(status.st_size), most), system_page_size());
  if (size > machine_memory())
    make_error(Errc::protocol_error, "the peer's shared memory is larger than this machine's memory").raise();
  Mapping mapping{reserve_addresses(size, PROT_NONE), size};
  const int protection = rights == Rights::read ? PROT_READ : PROT_READ | PROT_WRITE;
  if (::mmap(mapping.data(), size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    throw_system_error(concat("map ", size_text(size), " of shared memory"));
  }
  hint_mapped({mapping.data(), size}, status.st_ino);
  return mapping;
}

Mapping Mapping::again(std::size_t size) const noexcept {
  void* copy = ::mremap(data(), 0, size, MREMAP_MAYMOVE);
  return copy != MAP_FAILED ? Mapping{static_cast<std::byte*>(copy), size} : Mapping{};
}

void Mapping::populate() const noexcept {
  // A read fault maps its neighbours too, writable, and so is many times faster than a write fault.
  ::madvise(data(), size(), MADV_POPULATE_READ);
}

Fd make_memory_file(const char* name, std::size_t size) {
  if (const std::size_t memory = machine_memory(); size > memory) {
    make_error(Errc::out_of_resources, "cannot allocate ", size, " bytes: this machine has only ", size_text(memory))
        .raise();
  }
  const QuietWrites quiet;  // The limit on the size of files (ulimit -f) holds for this one too.
  Fd fd{::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  if (!fd ||
      ::ftruncate(fd.get(), static_cast<off_t>(round_up(std::max<std::size_t>(size, 1), system_page_size()))) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw_system_error(concat("create ", size_text(size), " of shared memory"));
  }
  return fd;
}

void reserve_pages(int fd, const Mapping& mapping) {
  // Other processes of the container may be allocating too, so the room is checked again at each step.
  constexpr std::size_t step = 64 * mib;
  for (std::size_t first = 0; first < mapping.size(); first += step) {
    require_room_in_cgroups(mapping.size() - first);
    const std::size_t end = std::min(first + step, mapping.size());
    // Collapsing works even where memory files get no huge pages by themselves. It needs one small page to start from.
    for (std::size_t offset = first; offset + huge_page <= end; offset += huge_page) {
      if (reserve(fd, offset, 1) != 0) break;
      static_cast<void>(*static_cast<const volatile std::byte*>(mapping.data() + offset));
      if (::madvise(mapping.data() + offset, huge_page, MADV_COLLAPSE) != 0 && errno != EAGAIN) break;
    }
    if (reserve(fd, first, end - first) != 0 && errno != EOPNOTSUPP) {
      const char* remedy = errno == ENOSPC ? "Free some memory, or allow more (sysctl vm.overcommit_memory)." : "";
      throw_system_error(concat("reserve ", size_text(mapping.size()), " of shared memory"), remedy);
    }
  }
  mapping.populate();
}

void discard_pages(int fd, std::size_t size) noexcept {
  ::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size));
}

void discard_whole_pages(std::span<std::byte> bytes) noexcept {
  const std::span<std::byte> pages = whole_pages(bytes);
  if (!pages.empty()) ::madvise(pages.data(), pages.size(), MADV_REMOVE);
}

void forbid_new_writers(Fd& file) {
  ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE);
  void* trial = ::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (trial == MAP_FAILED) return;
  ::munmap(trial, 1);
  // gVisor takes that seal and ignores it, and Linux before 5.1 lacks it. The mode keeps another user from opening the
  // read-only descriptor anew.
  ::fchmod(file.get(), S_IRUSR);
  if (Fd read_only{::open(concat("/proc/self/fd/", file.get()).c_str(), O_RDONLY | O_CLOEXEC)})
    file = std::move(read_only);
}

}  // namespace weft::detail

// Reading the memory controller of either version of control groups.
#include "engine/memory/memory_limit.hpp"

#include <sys/sysinfo.h>

#include <algorithm>

#include "engine/support/cgroup.hpp"
#include "engine/support/system.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// Smaller allocations are checked together, since a check reads several files. As much is kept free for them.
constexpr std::size_t bytes_between_checks = 4 * mib;
constinit std::atomic<std::size_t> unchecked_bytes{0};

struct MemoryController {
  const char* limit;
  const char* usage;
  const char* swap_limit;
  const char* swap_usage;
  const char* stat_prefix;
  bool swap_includes_memory;
};
constexpr std::array memory_controllers{MemoryController{"max", "current", "swap.max", "swap.current", "", false},
                                        MemoryController{"limit_in_bytes", "usage_in_bytes", "memsw.limit_in_bytes",
                                                         "memsw.usage_in_bytes", "total_", true}};

void require_room_in(const std::string& folder, const MemoryController& controller, std::size_t size) {
  // Version 1 writes a huge number for no limit.
  const auto read = [&](const char* name) -> std::optional<std::int64_t> {
    const std::uint64_t number = number_in_file(concat(folder, "/memory.", name)).value_or(UINT64_MAX);
    return number <= INT64_MAX / 4 ? std::optional{static_cast<std::int64_t>(number)} : std::nullopt;
  };
  const std::optional<std::int64_t> limit = read(controller.limit);
  if (!limit) return;
  const std::vector<std::string> stat = words_in(read_file(folder + "/memory.stat", 16 * kib).value_or(""));
  std::int64_t cached = 0;
  for (const char* kind : {"active_file", "inactive_file", "slab_reclaimable"})
    cached += static_cast<std::int64_t>(number_after(stat, concat(controller.stat_prefix, kind)).value_or(0));
  const std::int64_t in_memory = *limit - read(controller.usage).value_or(0) + cached;

  struct sysinfo machine{};
  ::sysinfo(&machine);
  std::int64_t room = in_memory + static_cast<std::int64_t>(machine.freeswap * machine.mem_unit);
  if (const auto swap_limit = read(controller.swap_limit)) {
    const std::int64_t left = *swap_limit - read(controller.swap_usage).value_or(0);
    room = std::min(room, left + (controller.swap_includes_memory ? cached : in_memory));
  }
  // The kernel's tables for the pages count too.
  if (std::cmp_less_equal(size + size / 128 + bytes_between_checks, room)) return;
  make_error(Errc::out_of_resources, "cannot allocate ", size_text(size), ": this process's control group has ",
             size_text(static_cast<std::uint64_t>(std::max<std::int64_t>(room, 0))), " left of its memory limit of ",
             size_text(static_cast<std::uint64_t>(*limit)), ". Raise the container's limit (", folder, "/memory.",
             controller.limit, ").")
      .raise();
}

void require_room_in_all(std::size_t size) {
  for (const std::string& folder : cgroup_folders("memory")) {
    for (const MemoryController& controller : memory_controllers) require_room_in(folder, controller, size);
  }
}

}  // namespace

void require_room_in_cgroups(std::size_t size) {
  // Relaxed: it is only an estimate. After a refusal it stays high, so that the next call checks too.
  if (unchecked_bytes.fetch_add(size, std::memory_order_relaxed) + size < bytes_between_checks) return;
  require_room_in_all(size);
  unchecked_bytes.store(0, std::memory_order_relaxed);
}

}  // namespace weft::detail

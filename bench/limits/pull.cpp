// A limit of memory that the other side cannot map: the kernel copies it from another process.
#include "limits/limits.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <optional>
#include <system_error>

#include "support/child.hpp"

namespace weft::bench {
namespace {

void pull(benchmark::State& state, std::size_t size) {
  const pid_t owner = child::call([] { return getpid(); });
  const iovec source = child::call([size] {
    static std::optional<HeapMemory> memory;
    return iovec{memory.emplace(size, fresh).data(), size};
  });
  const HeapMemory memory{size, stale};
  const iovec target{memory.data(), size};
  const auto read = [&] { return process_vm_readv(owner, &target, 1, &source, 1, 0) == static_cast<ssize_t>(size); };
  if (!read()) {  // Containers often forbid the call.
    return state.SkipWithError(("process_vm_readv: " + std::generic_category().message(errno)).c_str());
  }
  write_pattern(memory.bytes(), stale);
  time_stream(state, size, [&](std::uint64_t count) {
    for (std::uint64_t i = 0; i < count; ++i) verify(read(), "the length of a read");
  });
  verify_pattern(memory.bytes(), fresh);
}

}  // namespace

void add_pull_cases() { add_cases("process_vm_readv", powers_of_two(8, 256 * MiB), pull); }

}  // namespace weft::bench

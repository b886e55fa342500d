// The yardstick for caches in host memory: a loop of memcpy in one process, over addresses that are already known.
#include <cstddef>
#include <cstdint>
#include <cstring>

extern "C" void weft_gather(std::byte* to, const std::int64_t* to_offsets, const std::byte* from,
                            const std::int64_t* from_offsets, std::size_t count, std::size_t size) {
  for (std::size_t page = 0; page < count; ++page) std::memcpy(to + to_offsets[page], from + from_offsets[page], size);
}

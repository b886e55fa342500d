// Each kind of memory that a CUDA program may hand to Weft.
#pragma once

#include "support/pattern.hpp"

#include <weft/weft.hpp>

#include <ostream>

namespace weft::test {

enum class Kind : std::uint8_t {
  heap,
  allocated,  ///< By `Context::allocate`.
  pinned,
  managed,
  gpu,              ///< By `cuMemAlloc`.
  gpu_sub_range,    ///< At an odd place in a larger allocation, as from a caching allocator.
  virtual_shared,   ///< One physical allocation for each granule, which can be exported as a descriptor.
  virtual_private,  ///< The same, without a handle type.
  virtual_fabric,   ///< The same, with a fabric handle alone.
  pool_shared,
  pool_private,  ///< From the default pool.
};
std::ostream& operator<<(std::ostream& stream, Kind kind);

inline bool is_on_gpu(Kind kind) { return kind >= Kind::gpu; }
/// Whether another process can map it.
inline bool is_exportable(Kind kind) {
  return is_on_gpu(kind) && kind != Kind::virtual_private && kind != Kind::pool_private;
}

/// Between any kinds of memory. It is done when it returns.
void copy_now(int gpu, void* to, const void* from, std::size_t size);

class Allocation {
 public:
  Allocation(const Context& context, Kind kind, std::size_t size, int gpu);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  /// After `free`, where it was.
  [[nodiscard]] std::span<std::byte> span() const { return {data_, size_}; }
  /// Registers it at the first call.
  Region& region();

  /// Both are done when they return.
  [[nodiscard]] Bytes contents() const;
  void assign(std::span<const std::byte> bytes) const;

  /// Doubles virtual memory in place, once, as a framework grows a segment. Its region ends.
  void grow();
  /// Takes one physical allocation out of virtual memory, once, without telling Weft.
  void unmap_granule(std::size_t index);
  /// Puts a new physical allocation in the place of one, as an engine does that sleeps and wakes.
  void replace_granule(std::size_t index);
  /// Gives the memory back without telling Weft, so its region stays.
  void free();
  /// Ends its region first, as a careful program does.
  void discard();

 private:
  void map_granules(std::size_t end);

  Context context_;
  Kind kind_;
  int gpu_;
  std::size_t size_;
  std::byte* data_ = nullptr;
  unsigned long long base_ = 0;  ///< What the driver gave, until it is freed.
  std::size_t granule_ = 0, mapped_ = 0, reserved_ = 0;
  std::size_t hole_ = SIZE_MAX;  ///< Where a granule has been unmapped.
  Bytes heap_;
  Region region_;
};

}  // namespace weft::test

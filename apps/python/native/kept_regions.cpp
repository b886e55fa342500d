// The program holds an array if its owner has more references than the regions here account for.
#include "kept_regions.hpp"

#include <map>
#include <set>

namespace weft::python {
namespace {

struct KeptRegion {
  Borrowed::Owner owner;
  std::unique_ptr<Memory> memory;  // It goes first, so no peer reaches memory that was given back.
};
using KeptRegions = std::multimap<const std::byte*, KeptRegion>;

KeptRegions& kept_regions() {
  static auto* const regions = new KeptRegions;  // They may outlive the interpreter.
  return *regions;
}

bool is_held_beyond(const Borrowed::Owner& owner, Py_ssize_t own_references) {
  static constinit FromPackage has_tensors{"weft._tensors", "has_tensors"};
  return Py_REFCNT(owner.object.ptr()) > own_references ||
         (owner.is_storage && has_tensors(owner.object).ptr() == Py_True);
}

void keep_or_delete(Memory* dropped) noexcept {
  KeptRegion region{{}, std::unique_ptr<Memory>{dropped}};
  if (!dropped->is_key_out || !dropped->borrowed || Py_IsInitialized() == 0) return;
  const nb::error_scope earlier_exception;
  static_cast<void>(attempt([&] {
    const std::byte* const data = dropped->open().data();
    region.owner = dropped->borrowed->owner();
    if (!region.owner.object.is_valid()) return;
    dropped->borrowed.reset();
    if (is_held_beyond(region.owner, 2)) kept_regions().emplace(data, std::move(region));
  }));
}

}  // namespace

std::shared_ptr<Memory> share(std::unique_ptr<Memory> memory) { return {memory.release(), keep_or_delete}; }

std::unique_ptr<Memory> take_kept(const std::shared_ptr<Context>& context, const Borrowed& array, Access access) {
  release_unheld();
  const std::span<std::byte> bytes = array.span();
  for (auto [at, end] = kept_regions().equal_range(bytes.data()); at != end; ++at) {
    const Memory& memory = *at->second.memory;
    if (memory.context.lock() == context && memory.access == access && memory.is_writable == array.is_writable &&
        memory.open().size() == bytes.size())
      return std::move(kept_regions().extract(at).mapped().memory);
  }
  return nullptr;
}

void release_unheld(bool is_due) {
  static constinit std::size_t calls = 0;
  if (!is_due && ++calls * 16 < kept_regions().size()) return;
  calls = 0;
  KeptRegions all = std::exchange(kept_regions(), {});  // Other threads may run meanwhile.
  std::map<const PyObject*, Py_ssize_t> own_references;
  std::set<const void*> holds;
  for (const auto& [data, region] : all)
    own_references[region.owner.object.ptr()] += holds.insert(region.owner.hold.get()).second ? 2 : 1;
  for (auto at = all.begin(); at != all.end();) {
    const KeptRegion& region = at->second;
    const auto next = std::next(at);
    if (!region.memory->context.expired() && is_held_beyond(region.owner, own_references[region.owner.object.ptr()]))
      kept_regions().insert(all.extract(at));
    at = next;
  }
}

}  // namespace weft::python

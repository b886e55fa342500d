// Mapping more of a peer's key table, without a descriptor for it.
#include "transports/local/peer_keys.hpp"

#include <sys/stat.h>

namespace weft::detail::local {

PeerKeys::PeerKeys(const Fd& file) {
  static_assert(sizeof(PublicTable) == (PublicTable::capacity + 1) * sizeof(PublicTable::Entry));
  mappings_[0] = Mapping::of_file(file.get(), Mapping::Rights::read, size_at(0));
  if (struct stat status{}; ::fstat(file.get(), &status) != 0 || std::cmp_less(status.st_size, sizeof(PublicTable)))
    Error{Errc::unreachable, "the peer's shared memory is too small"}.raise();
  tables_[0] = reinterpret_cast<const PublicTable*>(mappings_[0].data());
}

const PublicTable* PeerKeys::extend(std::size_t step) const noexcept {
  const std::scoped_lock lock{mutex_};
  if (!mappings_[step]) mappings_[step] = mappings_[0].again(size_at(step));
  return tables_[step] = reinterpret_cast<const PublicTable*>(mappings_[step].data());
}

}  // namespace weft::detail::local

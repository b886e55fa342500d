// The fast way for page tables on GPUs: checks the indices and copies them to pinned memory, in one pass.
#pragma once

#include <weft/page_table.hpp>

#include "transports/chunk.hpp"

namespace weft::detail {

class Paged final : public PageList, public Pooled {
 public:
  /// Null unless both sides are GPU memory and each side's pages are all in one run, with equal sizes.
  /// Null means only "not this way": the general way will either work or say why not.
  static std::unique_ptr<Paged> make(const Pages& local, const RemotePages& remote);

  /// For a way that takes no pages. They last as long as this does.
  std::span<const Segment> segments();

  // The memory of the two runs, for the length of the call.
  const Slice* local_memory = nullptr;
  const RemoteSlice* remote_memory = nullptr;

 private:
  PoolVector<Segment> segments_;
};

}  // namespace weft::detail

// The two pinned processes: this one, which is the near side, and the `child`.
#pragma once

#include "service/options.hpp"

namespace weft::bench {

/// Call it before the processes of each link are forked.
void prepare_pair(Link link);
/// Makes the link, both pools, and the list of contenders, which are connected when they first run.
const Contenders& start_pair(Link link, const Options& options);
/// Weft adapts to its traffic, so each row gets new workers, lest it depend on the row before.
void renew_weft();

struct Run {
  std::size_t pieces = 0;
  std::size_t bytes = 0;
  double seconds = 0;
};
/// Moves about `count` pieces, after some more to warm up. Then it checks every byte, and throws if one is wrong.
Run run_pair(std::size_t contender, const Work& work, std::size_t count);

}  // namespace weft::bench

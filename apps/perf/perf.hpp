// `weft perf`: the tests of UCX's `ucx_perftest`, under the same flags.
#pragma once

#include "perf/flags.hpp"

namespace weft::apps::perf {

/// Serves, runs against a server, or does both, as the flags say.
void run(const Flags& typed);

}  // namespace weft::apps::perf

// `Worker::wait_counter` for a word in GPU memory.
#pragma once

#include "actors/transfer/arguments.hpp"

namespace weft::detail {

class WorkerCore;

/// `counter` has been checked.
Future<std::uint64_t> wait_gpu_counter(WorkerCore& worker, const LocalBytes& counter, std::uint64_t target);

}  // namespace weft::detail

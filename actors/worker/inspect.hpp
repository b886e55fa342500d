// Reading a worker's state from any thread, for metrics and `explain()`.
#pragma once

#include <functional>

namespace weft::detail {

class WorkerCore;

/// Like `WorkerCore::call`, for a function that changes nothing. A call would take an inline worker away from the
/// thread that drives it, and run its handlers on a thread that only came to look.
void inspect(WorkerCore& worker, const std::function<void()>& read);

}  // namespace weft::detail

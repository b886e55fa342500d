// Connecting and listening, as a worker's operations.
#pragma once

#include <weft/worker.hpp>

namespace weft::detail {

Future<Endpoint> connect(WorkerCore& worker, std::string_view address);
Listener listen(WorkerCore& worker, std::string_view address);

}  // namespace weft::detail

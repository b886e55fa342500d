// Connecting and listening, as a worker's operations.
#pragma once

#include <weft/worker.hpp>

namespace weft::detail {

Future<Endpoint> connect(WorkerCore& worker, std::string_view address);
Future<Endpoint> connect(WorkerCore& worker, const Metadata& metadata);
/// Throws unless the listener is this worker's.
std::string address_of(const Listener& listener, const WorkerCore& worker);
Listener listen(WorkerCore& worker, std::string_view address);

}  // namespace weft::detail

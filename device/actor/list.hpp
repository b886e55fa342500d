// What stands behind a DeviceList.
#pragma once

#include "device/actor/list_state.hpp"
#include "device/api/backend.hpp"

namespace weft::detail::cuda {

/// For a list that the worker's device actor has. Dropping the last handle tells the actor.
std::shared_ptr<ListCore> make_list_core(WorkerCore& worker, std::shared_ptr<ListState> state);

}  // namespace weft::detail::cuda

// Letting an `await` end without a turn of the event loop, which costs more than a small operation does.
#pragma once

#include "future.hpp"

namespace weft::python {

/// Whether the calling asyncio task has twice put off its cancellation so as not to lose a message. It must then take
/// no further one, or a steady stream of them would keep it running for ever.
bool is_cancel_overdue();
/// What such a task gets in place of a receive.
PyFuture never_started();

/// Makes a future awaitable, and a coroutine.
void bind_awaiting(nb::module_& module, nb::class_<PyFuture>& future);

}  // namespace weft::python

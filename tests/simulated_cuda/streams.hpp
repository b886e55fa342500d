// Work that runs later, in order, on a stream's own thread.
#pragma once

#include <functional>

#include "calls.hpp"

namespace weft::simulated {

/// `stream` must be of the current context. A `Failure` from `work` poisons that, and nothing more runs in it.
void enqueue(CUstream stream, std::function<void(const CUctx_st&)> work);

/// Makes the next work in `stream` wait for all that its context holds now.
void follow_all(CUstream stream);

/// The same for only the waits for a value: those of its context, or for a copy by the driver, those of its whole GPU.
void follow_value_waits(CUstream stream, bool of_whole_gpu);
/// Waits while another call keeps the current context locked.
void pass_launch_lock();

/// Waits for what is in `stream` now.
void finish(CUstream stream);
/// The same for every stream of a context, as a real driver does before it frees memory.
void finish_all(const CUctx_st& context);
/// The same, and meanwhile nothing can be started in the current context.
void finish_all_and_block_launches(const CUctx_st& context);

}  // namespace weft::simulated

// Keeping the bytes of a PyTorch storage alive, whatever is done to the storage meanwhile.
//
// A reference to a storage does not keep its bytes: `resize_` and `share_memory_` free them and put others in their
// place, and PyTorch has no call to pin them. So a hold takes over the duty to free them, by changing one word of the
// storage's data pointer. At its end it hands that duty back, or frees the bytes if the storage has moved on.
#pragma once

#include <memory>

#include "interpreter.hpp"

namespace weft::python {

/// `storage` is a `torch.UntypedStorage`. Make and destroy the result with the GIL held.
std::shared_ptr<const void> hold_torch_storage(nb::object storage, bool is_on_gpu);

}  // namespace weft::python

// What the driver says about a pointer. The answers are those of an H100 under CUDA 13.
#include <cstring>

#include "address_space.hpp"

using namespace weft::simulated;

namespace {

template <class T>
void answer(void* place, T value) {
  std::memcpy(place, static_cast<const void*>(&value), sizeof(T));
}

void describe(AddressSpace& space, CUdeviceptr address, CUpointer_attribute attribute, void* place) {
  static const Mapping nothing{Origin::virtual_memory, 0};
  const Mapping* found = space.find(address);
  const Mapping& mapping = found != nullptr ? *found : nothing;

  std::pair range{mapping.address, mapping.size};
  if (mapping.origin == Origin::virtual_memory) {
    range = space.reservation_at(address);
    for (const auto& [size, start] : space.given_back) {
      if (start == range.first) range = {};
    }
  }
  const Physical* exported = mapping.pool != nullptr ? mapping.pool->identity.get() : mapping.physical.get();

  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return answer<unsigned>(place, !found                             ? 0
                                     : mapping.origin == Origin::pinned ? CU_MEMORYTYPE_HOST
                                                                        : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return answer<int>(place, !found ? -2 : mapping.physical ? mapping.physical->device : mapping.context->device);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return answer<void*>(place, mapping.context);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return answer<CUdeviceptr>(place, found && is_reached(mapping, current()) ? address : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return answer<unsigned>(place, mapping.origin == Origin::managed);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return answer<unsigned>(place, mapping.origin == Origin::plain);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return answer<unsigned>(place, exported != nullptr ? exported->handle_types : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return answer<unsigned>(place, mapping.syncs_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return answer(place, mapping.buffer_id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return answer(place, range.first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return answer(place, range.second);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return answer(place, mapping.address);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      return answer(place, mapping.size);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return answer<void*>(place, mapping.pool);
    default:
      throw Failure{CUDA_ERROR_NOT_SUPPORTED};
  }
}

}  // namespace

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** places, CUdeviceptr address) {
  return call([&] {
    const std::shared_lock lock{the<AddressSpace>().mutex};
    for (unsigned i = 0; i < count; ++i) describe(the<AddressSpace>(), address, attributes[i], places[i]);
  });
}

/// The attribute is only noted, since this driver's synchronous copies always finish before they return.
CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    const std::scoped_lock lock{the<AddressSpace>().mutex};
    Mapping* mapping = the<AddressSpace>().find(address);
    require(mapping != nullptr && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    require(mapping->origin != Origin::virtual_memory, CUDA_ERROR_NOT_SUPPORTED);
    mapping->syncs_memops = *static_cast<const unsigned*>(value) != 0;
  });
}
CUresult cuCtxGetFlags(unsigned* flags) {
  return call_in_context([&](CUctx_st& context) { *flags = context.flags; });
}
CUresult cuCtxSetFlags(unsigned flags) {
  return call_in_context([&](CUctx_st& context) { context.flags = flags; });
}

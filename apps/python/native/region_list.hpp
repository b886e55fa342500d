// Many tensors of any shapes, which are registered, described to a peer and moved as one.
#pragma once

#include "page_tables.hpp"

namespace weft::python {

/// `weft.RegionList`
struct PyRegionList {
  /// Null once it has been released.
  std::shared_ptr<Memories> memories;
};

/// `weft.RemoteRegionList`
struct PyRemoteRegionList {
  std::vector<RemoteRegion> regions;
};

/// `context.register_all(tensors, access)`
PyRegionList register_all(const Context& context, nb::handle tensors, std::optional<Access> access);
/// `context.import_all(key)`
PyRemoteRegionList import_all(const Context& context, std::string_view key);

void bind_region_lists(nb::module_& module);

}  // namespace weft::python

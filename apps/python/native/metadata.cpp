// Binds the opening of a worker's metadata.
#include "metadata.hpp"

#include <nanobind/stl/string.h>

namespace weft::python {

PyMetadata import_metadata(const PyContext& self, nb::handle blob) {
  const std::string bytes = copy_of(blob, "the blob");
  PyMetadata opened{self.context.get()->import_metadata(bytes), {}};
  for (const auto& [name, region] : opened.metadata.regions)
    opened.regions[name.c_str()] = PyRemoteRegion{{region, region}};
  return opened;
}

void bind_metadata(nb::module_& module) {
  nb::class_<PyMetadata>(module, "Metadata")
      .def_prop_ro("name", [](const PyMetadata& self) { return self.metadata.name; })
      .def_prop_ro("address", [](const PyMetadata& self) { return self.metadata.address; })
      .def_ro("regions", &PyMetadata::regions)
      .def_prop_ro("data", [](const PyMetadata& self) { return bytes_of(self.metadata.data); })
      .def("__repr__", [](const PyMetadata& self) {
        return "<weft.Metadata of " + self.metadata.name + " at " + self.metadata.address + ">";
      });
}

}  // namespace weft::python

// The extension module, weft._native. src/weft/_native.pyi documents it.
#include "metadata.hpp"
#include "nixl.hpp"
#include "page_tables.hpp"
#include "region_list.hpp"
#include "streams.hpp"
#include "worker.hpp"

NB_MODULE(_native, module) {  // NOLINT: the macro's names and parameters are nanobind's.
  using namespace weft::python;
  // Operations that are in flight at exit keep their objects, on purpose.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const weft::Exception& exception) {
      set_exception(exception.error());
    }
  });
  module.attr("__version__") = text_of(weft::version());
  bind_queue(module);
  bind_future(module);
  bind_streams(module);
  bind_memory(module);
  bind_page_tables(module);
  bind_region_lists(module);
  bind_metadata(module);
  bind_context(module);
  bind_endpoint(module);
  bind_worker(module);
  bind_metrics(module);
  nixl::bind_addresses(module);
  nixl::bind_prepared_list(module);
  nixl::bind_inbox(module);
  nixl::bind_transfers(module);
}

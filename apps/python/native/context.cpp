// Binds the context: settings, memory and keys.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "kept_regions.hpp"
#include "metadata.hpp"
#include "page_tables.hpp"
#include "region_list.hpp"
#include "worker.hpp"

namespace weft::python {
namespace {

/// Not `str()` of anything: that would make a secret of the word None.
std::string setting_text(const std::string& name, nb::handle value) {
  if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))
    return nb::cast<std::string>(nb::str{","}.attr("join")(value));
  if (PyUnicode_Check(value.ptr()) || PyNumber_Check(value.ptr()) != 0 || nb::hasattr(value, "__fspath__"))
    return nb::cast<std::string>(nb::str{value});
  throw nb::type_error(("the setting " + name + " must be a string, a number, a path or a list of strings").c_str());
}

void make_context(PyContext* self, const nb::kwargs& given) {
  Settings settings;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string>(key);
    settings.set(name, setting_text(name, value));
  }
  std::construct_at(self, PyContext{Owned{without_gil([&] { return Context{settings}; })}});
}

PyRegion region_of(std::unique_ptr<Memory> memory) {
  Slice whole = memory->open();
  return {{std::move(whole), share(std::move(memory))}};
}

std::unique_ptr<Memory> memory_of(Region region, Access access) {
  return std::make_unique<Memory>(Memory{nullptr, Owned{std::move(region)}, access});
}

PyRegion allocate_region(const PyContext& self, std::size_t size, std::string_view access) {
  const Context& context = *self.context.get();
  const Access rights = access_named(access);
  return region_of(memory_of(without_gil([&] { return context.allocate(size, rights); }), rights));
}

/// The memory that `register` is given: an array, or an address and a length.
std::unique_ptr<const Borrowed> borrow_whole(nb::handle memory) {
  if (!PyTuple_Check(memory.ptr())) {
    auto borrowed = std::make_unique<const Borrowed>(memory, "the memory", Borrowed::Purpose::to_write);
    borrowed->require_dense();
    return borrowed;
  }
  const auto [address, length] = address_and_length(memory);
  return std::make_unique<const Borrowed>(address, length);
}

PyRegion register_region(const PyContext& self, nb::handle memory, std::optional<std::string_view> access) {
  return register_borrowed(self.context.get(), borrow_whole(memory),
                           access ? std::optional{access_named(*access)} : std::nullopt);
}

PyRemoteRegion import_region(const PyContext& self, nb::handle key) {
  const std::string bytes = PyUnicode_Check(key.ptr()) ? nb::cast<std::string>(key) : copy_of(key, "the key");
  const RemoteRegion region = self.context.get()->import_key(bytes);
  return {{region, region}};
}

PyRegionList register_list(const PyContext& self, nb::handle tensors, std::optional<std::string_view> access) {
  return register_all(*self.context.get(), tensors, access ? std::optional{access_named(*access)} : std::nullopt);
}

PyRemoteRegionList import_list(const PyContext& self, nb::handle key) {
  return import_all(*self.context.get(), copy_of(key, "the key"));
}

PyPageTable<Slice> make_page_table(const PyContext& self, nb::handle tensors, nb::handle names,
                                   std::optional<std::string_view> access) {
  return table_of_tensors(self.context.get(), tensors, names,
                          access ? std::optional{access_named(*access)} : std::nullopt);
}

PyPageTable<RemoteSlice> import_page_table(const PyContext& self, nb::handle key) {
  const std::string bytes = copy_of(key, "the key");
  return {self.context.get()->import_table(bytes)};
}

nb::dict settings_in(const PyContext& self) {
  static constinit FromPackage make{"weft.records", "Setting"};
  nb::dict settings;
  for (const SettingInfo& it : self.context.get()->settings())
    settings[it.name.c_str()] = make(text_of(it.value), text_of(it.source), it.range, it.help);
  return settings;
}

nb::dict transports_in(const PyContext& self) {
  static constinit FromPackage make{"weft.records", "Transport"};
  const Context& context = *self.context.get();
  nb::dict transports;
  for (const TransportInfo& it : without_gil([&] { return context.transports(); })) {
    nb::list details;
    for (const std::string& line : it.details) details.append(text_of(line));
    transports[it.name.c_str()] = make(it.usable, details);
  }
  return transports;
}

void set_log_handler(const PyContext& self, nb::handle handler) {
  std::function<void(LogLevel, std::string_view)> relay;
  if (const std::shared_ptr<Subscription> subscription = subscribe_handler(handler)) {
    relay = [subscription](LogLevel level, std::string_view line) {
      const int as_in_logging = 50 - 10 * static_cast<int>(level);
      subscription->send(
          [as_in_logging, text = std::string{line}] { return nb::make_tuple(as_in_logging, text_of(text)); });
    };
  }
  const Context& context = *self.context.get();
  without_gil([&] { context.on_log(std::move(relay)); });
}

}  // namespace

std::pair<std::uintptr_t, std::size_t> address_and_length(nb::handle tuple) {
  std::uintptr_t address = 0;
  std::size_t length = 0;
  if (PyTuple_Size(tuple.ptr()) != 2 || !nb::try_cast(nb::handle{PyTuple_GetItem(tuple.ptr(), 0)}, address) ||
      !nb::try_cast(nb::handle{PyTuple_GetItem(tuple.ptr(), 1)}, length)) {
    throw nb::type_error("a tuple to register is (address, length): two integers that are not negative");
  }
  return {address, length};
}

void wait_until_idle(const Context& context, Stream of_tensor) {
  if (const Stream stream = stream_for(nb::none(), of_tensor)) {
    const Worker helper{context, Mode::inline_progress};
    Future<void> idle = after(helper, stream->handle, stream->gpu);
    wait_interruptibly(for_ever, [&](Seconds slice) { return idle.wait_for(slice); });
    idle.get();
  }
}

PyRegion register_borrowed(const std::shared_ptr<Context>& context, std::unique_ptr<const Borrowed> borrowed,
                           std::optional<Access> access) {
  const MutableBuffer bytes{borrowed->span()};
  const Access rights = access.value_or(borrowed->is_writable ? Access::read_write : Access::read);
  constexpr const char* read_only = "the memory is read-only, so its access can only be \"read\"";
  if (!borrowed->is_writable && rights != Access::read) refuse(Errc::access_denied, read_only);
  wait_until_idle(*context, borrowed->busy_stream);
  std::unique_ptr<Memory> memory = take_kept(context, *borrowed, rights);
  if (!memory) {
    Region region = without_gil([&] {
      return borrowed->is_writable ? context->register_memory(bytes, rights) : context->register_read_only(bytes);
    });
    // The library has looked at all the pages, and not only at the two ends.
    const Access given = context->import_key(region.key()).access();
    if (access && given != *access) refuse(Errc::access_denied, read_only);
    memory = memory_of(std::move(region), given);
    memory->is_writable = borrowed->is_writable && given == rights;
    memory->is_on_gpu = borrowed->is_on_gpu;
    memory->context = context;
  }
  memory->borrowed = std::move(borrowed);
  return region_of(std::move(memory));
}

void bind_context(nb::module_& module) {
  module.def("_release_unheld", release_unheld, "is_due"_a);
  nb::class_<PyContext>(module, "Context")
      .def("__init__", make_context, "settings"_a)
      .def("allocate", allocate_region, "size"_a, "access"_a = "read_write")
      .def("register", register_region, "memory"_a, "access"_a = nb::none())
      .def("import_key", import_region, "key"_a)
      .def("register_all", register_list, "tensors"_a, "access"_a = nb::none())
      .def("import_all", import_list, "key"_a)
      .def("page_table", make_page_table, "tensors"_a, "dims"_a, "access"_a = nb::none())
      .def("import_table", import_page_table, "key"_a)
      .def("import_metadata", import_metadata, "blob"_a)
      .def("settings", settings_in)
      .def("transports", transports_in)
      .def("on_log", set_log_handler, "handler"_a.none());
}

}  // namespace weft::python

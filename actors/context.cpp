// The public Context. What needs the device layer is defined there.
#include <weft/context.hpp>

#include "actors/transfer/arguments.hpp"
#include "actors/worker/context_core.hpp"
#include "engine/memory/page_rights.hpp"
#include "engine/pages/table_state.hpp"
#include "engine/support/log_sink.hpp"

namespace weft {
namespace {

using detail::ContextCore;

/// Marks host memory as pinned, which lets a GPU copy it, if Weft's kernels for that can be loaded.
detail::GpuAllocation describe_host(const detail::LocalBytes& bytes) {
  detail::Gpus* gpus = detail::Gpus::get();
  const auto pinned = gpus != nullptr ? gpus->find_pinned(bytes.data) : std::nullopt;
  if (!pinned || !pinned->holds(bytes.data, bytes.size) || !attempt([&] { gpus->prepare(pinned->device); })) return {};
  return {.device = pinned->device, .sharing = detail::Sharing::pinned_host};
}

Region register_buffer(ContextCore& core, const char* operation, const ConstBuffer& buffer, Access access,
                       bool is_writable) {
  detail::LocalBytes bytes;
  if (!detail::resolve(buffer, is_writable, bytes))
    detail::blame(operation, "the buffer", detail::why_unusable(buffer)).raise();
  if (detail::is_on_host(bytes)) {
    // Rights come from the pages, or a peer's access could end this process.
    const Access pages = detail::page_rights(bytes.bytes(), is_writable ? Access::read_write : Access::read);
    if (pages == Access::none) {
      detail::make_error(Errc::invalid_argument, operation, ": the buffer's ", bytes.size,
                         " bytes are not all readable memory. It was freed, or its size is too great.")
          .raise();
    }
    if (pages == Access::read && access == Access::write)
      detail::make_error(Errc::access_denied, operation, ": asks for write access to read-only pages.").raise();
    if (pages == Access::read && access == Access::read_write) access = Access::read;
    return core.domain->register_memory({bytes.data, bytes.size}, access, is_writable && pages != Access::read, {},
                                        describe_host(bytes));
  }

  detail::Ref<detail::RegionState> keeper;
  if (const Error error = detail::locate_on_gpu(bytes, *core.domain, keeper))
    detail::blame(operation, "the buffer", error).raise();
  detail::Gpus::get()->prepare(bytes.region->location().device);
  return core.domain->register_memory({bytes.data, bytes.size}, access, is_writable, bytes.region->location(),
                                      *bytes.region->gpu());
}

}  // namespace

detail::Bytes detail::host_bytes(const char* operation, const char* role, const ConstBuffer& buffer) {
  LocalBytes bytes;
  if (const Error error = resolve_on_host(buffer, bytes)) blame(operation, role, error).raise();
  return bytes.bytes();
}

std::string_view version() noexcept { return WEFT_VERSION; }

Region Context::allocate(std::size_t size, Access access) const {
  return checked(core_).domain->allocate(size, access);
}

Region Context::register_memory(MutableBuffer memory, Access access) const {
  return register_buffer(checked(core_), "register_memory", memory, access, true);
}

Region Context::register_read_only(ConstBuffer memory) const {
  return register_buffer(checked(core_), "register_read_only", memory, Access::read, false);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): a key may come to need its context's devices.
RemoteRegion Context::import_key(ConstBuffer key) const {
  return detail::import_key(detail::host_bytes("import_key", "the buffer", key));
}

RemotePageTable Context::import_table(ConstBuffer key) const {
  return detail::import_table(detail::host_bytes("import_table", "the buffer", key));
}

std::vector<SettingInfo> Context::settings() const { return checked(core_).config.listing; }

void Context::on_log(std::function<void(LogLevel, std::string_view)> callback) const {
  checked(core_).config.log_sink->set_callback(std::move(callback));
}

}  // namespace weft

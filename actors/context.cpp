// The public Context.
#include <weft/context.hpp>

#include "actors/transfer/arguments.hpp"
#include "actors/worker/context_core.hpp"
#include "transports/setup/survey.hpp"

namespace weft {
namespace {

using detail::ContextCore;

ContextCore& checked(const std::shared_ptr<ContextCore>& core) {
  if (!core) detail::make_error(Errc::invalid_argument, "the context was moved from").raise();
  return *core;
}

detail::LocalBytes checked(const char* operation, const ConstBuffer& buffer, bool is_written) {
  detail::LocalBytes bytes;
  if (!detail::resolve(buffer, is_written, bytes))
    detail::blame(operation, "the buffer", detail::why_unusable(buffer)).raise();
  return bytes;
}

}  // namespace

std::string_view version() noexcept { return WEFT_VERSION; }

Context::Context(const Settings& settings) : core_(std::make_shared<ContextCore>(settings)) {
  detail::check_against_machine(core_->config);
}

Region Context::allocate(std::size_t size, Access access) const {
  return checked(core_).domain->allocate(size, access);
}

Region Context::register_memory(MutableBuffer memory, Access access) const {
  const detail::LocalBytes bytes = checked("register_memory", memory, true);
  return checked(core_).domain->register_memory({bytes.data, bytes.size}, access, true, {});
}

Region Context::register_read_only(ConstBuffer memory) const {
  const detail::LocalBytes bytes = checked("register_read_only", memory, false);
  return checked(core_).domain->register_memory({bytes.data, bytes.size}, Access::read, false, {});
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): a key may come to need its context's devices.
RemoteRegion Context::import_key(ConstBuffer key) const {
  return detail::import_key(checked("import_key", key, false).bytes());
}

std::vector<SettingInfo> Context::settings() const { return checked(core_).config.listing; }

std::vector<TransportInfo> Context::transports() const {
  std::vector<TransportInfo> transports;
  for (detail::TransportSurvey& survey : detail::survey_transports(checked(core_).config, core_->hints)) {
    transports.push_back({std::move(survey.name), survey.is_usable, std::move(survey.details)});
  }
  return transports;
}

}  // namespace weft

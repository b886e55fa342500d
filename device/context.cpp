// The parts of the public Context that bring the device layer in. No room below knows of it.
#include "actors/worker/context_core.hpp"
#include "device/api/backend.hpp"
#include "transports/connect/registry.hpp"

namespace weft {

Context::Context(const Settings& settings) {
  detail::register_transport(detail::make_ipc_transport);
  core_ = std::make_shared<detail::ContextCore>(settings, detail::find_gpu_support());
}

std::vector<TransportInfo> Context::transports() const {
  const detail::ContextCore& core = checked(core_);
  const std::vector<std::string> names = core.transports.names();
  std::vector<TransportInfo> all;
  all.reserve(names.size());
  for (detail::TransportSurvey& survey : core.transports.survey(core.config, core.hints))
    all.push_back({names[all.size()], survey.is_usable, std::move(survey.details)});
  return all;
}

}  // namespace weft

// The parts of the public Context that bring the device layer in. No room below knows of it.
#include "actors/worker/context_core.hpp"
#include "device/support.hpp"

namespace weft {

Context::Context(const Settings& settings)
    : core_(std::make_shared<detail::ContextCore>(settings, detail::find_gpu_support())) {
  detail::check_against_machine(core_->config, core_->cards.get());
}

std::vector<TransportInfo> Context::transports() const {
  std::vector<detail::TransportSurvey> surveys =
      detail::survey_transports(checked(core_).config, core_->hints, core_->cards.get());
  surveys.push_back(detail::survey_gpus(core_->config));
  std::vector<TransportInfo> transports;
  transports.reserve(surveys.size());
  for (detail::TransportSurvey& survey : surveys)
    transports.push_back({std::move(survey.name), survey.is_usable, std::move(survey.details)});
  return transports;
}

}  // namespace weft

// What each transport can do on this machine, for people.
#pragma once

#include <string>
#include <vector>

#include "transports/verbs/support.hpp"

namespace weft::detail {

struct TransportSurvey {
  std::string name;
  bool is_usable;
  std::vector<std::string> details;  ///< A line that starts with "fix: " says what to do about the one before.
};

/// All but cuda_ipc, which the device layer knows about.
std::vector<TransportSurvey> survey_transports(const Config& config, const HintTable& hints,
                                               verbs::CardRegistry* cards);

/// Throws `Errc::invalid_setting` for settings that are well-formed, but name nothing that exists here.
void check_against_machine(const Config& config, verbs::CardRegistry* cards);

}  // namespace weft::detail

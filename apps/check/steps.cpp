// The command lines of the three tools.
#include "check/steps.hpp"

#include <filesystem>
#include <sstream>

namespace weft::apps::check {

std::string between(const std::string& text, const std::string& before, const char* ends) {
  const std::size_t found = text.find(before);
  if (found == std::string::npos) return {};
  const std::size_t begin = found + before.size();
  return text.substr(begin, text.find_first_of(ends, begin) - begin);
}

Host::Host(std::string its_info) : info(std::move(its_info)) {
  if (!why_no("verbs").empty()) return;
  const std::string verbs = info.substr(info.find("\nverbs: usable"));
  card = between(verbs, " uses ", " ");
  gid_index = between(between(verbs, "\n  " + card, "\n"), "GID ", " ");
}

std::string Host::why_no(const std::string& transport) const {
  if (info.find('\n' + transport + ": usable") != std::string::npos) return {};
  const std::string why = between(info, '\n' + transport + ": not usable\n  ", "\n");
  return why.empty() ? "`weft info` failed" : why;
}

std::string own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

Words operator+(Words words, const std::string& text) {
  std::istringstream parts{text};
  for (std::string word; parts >> word;) words.push_back(word);
  return words;
}

std::string program_of(const Step& step) {
  if (step.tool == Tool::weft) return own_program();
  return step.tool == Tool::ucx ? "ucx_perftest" : races.at(step.race).perftest;
}

Words command_for(const Step& step, const Host& host) {
  Words command{program_of(step)};
  if (step.tool == Tool::weft) command.emplace_back("perf");
  if (step.race == Step::no_race) return command;

  const Race& race = races.at(step.race);
  const unsigned iterations = step.is_quick != 0 ? 10 : race.iterations;
  command = command + ("-s " + std::to_string(race.size) + " -n " + std::to_string(iterations));
  if (step.tool == Tool::perftest) {
    const std::size_t colon = host.card.rfind(':');
    return command +
           ("-F -d " + host.card.substr(0, colon) + " -i " + host.card.substr(colon + 1) + " -x " + host.gid_index) +
           (race.is_latency() ? "--output=latency" : "--output=bandwidth") + (race.is_on_gpu ? "--use_cuda=0" : "");
  }
  if (step.is_on_one_card != 0)
    command.insert(command.begin(), (step.tool == Tool::ucx ? "UCX_NET_DEVICES=" : "WEFT_NET_DEVICES=") + host.card);
  return command + ("-f -v -w " + std::to_string(iterations / 10) + " -t " + race.test) +
         (race.is_latency() ? "" : "-O 32") + (race.is_on_gpu ? "-m cuda" : "");
}

}  // namespace weft::apps::check

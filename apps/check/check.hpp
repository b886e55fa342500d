// `weft check`: tries every operation between two hosts, compares its speed with other tools', and writes one report.
#pragma once

#include <string>

namespace weft::apps::check {

struct Flags {
  std::string server;
  std::string listen;
  std::string report = "weft-check.txt";
  bool quick = false;
};

/// Serves one run, or runs against a server. Throws if an operation has failed, after the whole report is written.
void run(const Flags& flags);

}  // namespace weft::apps::check

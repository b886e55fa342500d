// `weft cp`: copies files and folders to or from a folder that another `weft cp` serves.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weft::apps::cp {

inline constexpr std::uint16_t default_port = 13338;

struct Flags {
  std::vector<std::string> paths;  ///< The sources, then the target.
  std::uint16_t port = default_port;
  bool follow_links = false;
  bool exact_target = false;
  bool keep = false;
  bool replace = false;
  bool quiet = false;

  std::string serve;  ///< The folder to serve, in place of all the above.
  std::string listen = "127.0.0.1:" + std::to_string(default_port);
  bool once = false;
  double patience_s = 30;
};

/// Gives the exit status. Like cp, it reports a source that fails and goes on with the next.
int run(const Flags& flags);
void serve(const Flags& flags);

}  // namespace weft::apps::cp

// `weft info`: what Weft can do on this machine, or with one peer.
#pragma once

#include <string>

namespace weft::apps {

struct InfoFlags {
  std::string peer;  ///< `host:port`, or empty.
  bool settings = false;
};

void run_info(const InfoFlags& flags);

}  // namespace weft::apps

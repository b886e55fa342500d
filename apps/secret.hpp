// `weft secret`: makes the file that lets hosts connect to each other.
#pragma once

#include <string>

namespace weft::apps {

/// Only its owner can read the file. Throws if there is one already.
void make_secret(const std::string& path);

}  // namespace weft::apps

// `weft kv`: a prefill process hands the KV cache of each request to a decode process, layer by layer.
#pragma once

#include <cstddef>
#include <string>

namespace weft::apps::kv {

inline constexpr std::size_t max_tokens = 131072;

struct Flags {
  std::string listen;   ///< Be the prefill side alone, on this address.
  std::string prefill;  ///< Be the decode side alone, of the prefill process at this address.
  std::string memory = "host";
  std::size_t tokens = 1024;
  std::size_t requests = 5;
};

void run(const Flags& flags);

}  // namespace weft::apps::kv

// `weft block`: a server that makes one file a disk for many clients, and a client that loads and verifies it.
#pragma once

#include <cstdint>
#include <string>

namespace weft::apps::block {

struct ServeFlags {
  std::string file;
  std::uint64_t size = 0;  ///< Of a file that is to be made.
  std::string listen = "127.0.0.1:13339";
  unsigned threads = 4;
  double patience_s = 30;
};

struct LoadFlags {
  std::string server;
  unsigned clients = 4;
  unsigned depth = 8;
  std::uint64_t block_size = 4096;
  unsigned blocks = 1;  ///< In each request.
  unsigned write_percent = 30;
  double seconds = 5;
  std::uint64_t offset = 0;
  std::uint64_t span = std::uint64_t{64} << 20;
};

/// Returns when it is asked to stop.
void serve(const ServeFlags& flags);
void load(const LoadFlags& flags);

}  // namespace weft::apps::block

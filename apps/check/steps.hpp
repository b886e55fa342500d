// What `weft check` runs. The client names a step by its number, so a server runs no words that a peer chose.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "check/process.hpp"

namespace weft::apps::check {

enum class Memory : std::uint8_t { host, gpu, either };

/// A run of `weft perf --verify`.
struct Trial {
  const char* name;
  const char* flags;
  Memory memory = Memory::either;
};

inline constexpr std::array trials{
    Trial{"messages of 8 B, in turns", "-t tag_lat"},
    Trial{"messages of 4 KiB", "-t tag_bw -s 4k"},
    Trial{"messages of 1 MiB", "-t tag_bw -s 1M"},
    Trial{"unexpected messages of 64 KiB, on the heap", "-t tag_bw -s 64k -U --memory heap", Memory::host},
    Trial{"synchronous messages of 8 B", "-t tag_sync_bw"},
    Trial{"active messages of 8 B, in turns", "-t am_lat"},
    Trial{"active messages of 256 KiB", "-t am_bw -s 256k"},
    Trial{"puts of 8 B with a signal", "-t put_lat"},
    Trial{"puts of 1 MiB with a signal", "-t put_lat -s 1M"},
    Trial{"puts of 1 MiB, by threaded workers on the heap", "-t put_bw -s 1M --mode threaded --memory heap",
          Memory::host},
    Trial{"puts of 64 scattered pages", "-t put_bw -s 16k:64"},
    Trial{"reads of 8 B", "-t get"},
    Trial{"reads of 1 MiB", "-t get -s 1M -O 8"},
    Trial{"reads of 64 scattered pages", "-t get -s 16k:64"},
    Trial{"fetch-and-add", "-t add"},
    Trial{"swap", "-t swap"},
    Trial{"compare-and-swap", "-t cswap"},
    Trial{"puts of 1 MiB from the host", "-t put_lat -s 1M -m host,cuda", Memory::gpu},
    Trial{"reads of 1 MiB to the host", "-t get -s 1M -m host,cuda", Memory::gpu},
    Trial{"a kernel's puts of 4 KiB to a waiting kernel", "-t put_lat -s 4k -a cuda", Memory::gpu},
};

/// One measure, as Weft, perftest and UCX take it.
struct Race {
  const char* name;
  const char* test;      ///< Of `weft perf` and `ucx_perftest`.
  const char* perftest;  ///< Its program for the same work.
  unsigned size;
  unsigned iterations;
  bool is_on_gpu = false;

  [[nodiscard]] bool is_latency() const { return std::string_view{test}.ends_with("_lat"); }
};

inline constexpr std::array races{
    Race{"puts of 1 MiB", "ucp_put_bw", "ib_write_bw", 1 << 20, 10'000},
    Race{"puts of 64 KiB", "ucp_put_bw", "ib_write_bw", 64 << 10, 100'000},
    Race{"reads of 1 MiB", "ucp_get", "ib_read_bw", 1 << 20, 10'000},
    Race{"messages of 8 B, one way", "tag_lat", "ib_send_lat", 8, 100'000},
    Race{"puts of 1 MiB between GPUs", "ucp_put_bw", "ib_write_bw", 1 << 20, 10'000, true},
};

enum class Tool : std::uint8_t { weft, perftest, ucx };

/// What the client asks the server to start. It crosses the wire as it is.
struct Step {
  static constexpr std::uint8_t no_race = UINT8_MAX;
  Tool tool = Tool::weft;
  std::uint8_t race = no_race;
  std::uint8_t is_quick = 0;
  std::uint8_t is_on_one_card = 0;
};

/// One side, as `weft info` describes it.
struct Host {
  explicit Host(std::string its_info);

  /// Empty if that transport is usable.
  [[nodiscard]] std::string why_no(const std::string& transport) const;

  std::string info;
  std::string card;  ///< The first that host memory uses, such as "mlx5_0:1", or empty.
  std::string gid_index;
};

std::string own_program();
/// `text`, split at its spaces, after `words`.
Words operator+(Words words, const std::string& text);
std::string program_of(const Step& step);
/// The part of a step's command that both sides have.
Words command_for(const Step& step, const Host& host);
/// What lies in `text` between `before` and the next of `ends`, or nothing.
std::string between(const std::string& text, const std::string& before, const char* ends);

}  // namespace weft::apps::check

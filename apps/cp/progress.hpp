// How far a copy has got: a bar on a terminal, and elsewhere a plain line now and then.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace weft::apps::cp {

class Progress {
 public:
  explicit Progress(bool quiet) : quiet_(quiet) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Clears the bar.
  ~Progress();

  void show(std::uint64_t done, std::uint64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  bool quiet_;
  bool has_bar_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

/// Such as "1.5 GB".
std::string in_units(double bytes);

}  // namespace weft::apps::cp

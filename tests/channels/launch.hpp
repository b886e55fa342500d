// Runs a script, talks to it meanwhile, and says what went wrong in it.
#pragma once

#include "channels/steps.hpp"

#include <gtest/gtest.h>

#include <future>
#include <vector>

namespace weft::device {
inline void PrintTo(Status status, std::ostream* stream) { *stream << name(status); }
}  // namespace weft::device

namespace weft::test {

using Calls = std::vector<Call>;

/// A script with its report. Making one takes no CUDA call that waits for a kernel.
class Plan {
 public:
  explicit Plan(const Calls& calls, std::uint32_t rounds = 1);

  [[nodiscard]] const Script& script() const { return script_; }
  /// Returns once a team has come to a `mark`. Throws if none does.
  void await_mark() const;
  [[nodiscard]] bool has_marked() const;
  /// Lets one more round pass its `hold`.
  void let_go() const;
  /// Once the kernel has ended: it ran this often, and every thread got the answers that the script asks for.
  [[nodiscard]] ::testing::AssertionResult went_well(std::uint64_t runs = 1) const;

 private:
  [[nodiscard]] std::string faults() const;

  Script script_;
};

/// Plays a script from a thread of its own, since a launch blocks under some tools.
class Launch : public Plan {
 public:
  Launch(const Shape& shape, const Calls& calls, std::uint32_t rounds = 1);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch() { await_end(); }

  [[nodiscard]] ::testing::AssertionResult finish();

 private:
  void await_end() const;

  Shape shape_;
  std::future<void> end_;
};

[[nodiscard]] ::testing::AssertionResult plays(const Shape& shape, const Calls& calls, std::uint32_t rounds = 1);

const char* name_of(Level level);

}  // namespace weft::test

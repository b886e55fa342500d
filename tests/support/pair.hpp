// The fixture that most suites use: two contexts and workers, connected over one lane and driven in one mode.
#pragma once

#include "support/lanes.hpp"
#include "support/pattern.hpp"
#include "support/sanitizers.hpp"
#include "support/wait.hpp"

#include <deque>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

namespace weft::test {

struct Link {
  std::string lane;
  Mode mode;
};
std::ostream& operator<<(std::ostream& stream, const Link& link);

std::vector<Link> all_links();
/// Every lane, in one mode.
std::vector<Link> links(Mode mode);
/// One lane, in both modes.
std::vector<Link> links(const std::string& lane);
std::string link_name(const ::testing::TestParamInfo<Link>& info);

enum class Memory : std::uint8_t { allocated, heap };
inline constexpr std::array all_memory{Memory::allocated, Memory::heap};
std::ostream& operator<<(std::ostream& stream, Memory kind);

/// One party. The heap memory behind its regions lasts as long as it does, and outlives its worker.
class Side {
  std::deque<Bytes> heap_;

 public:
  Side(const Settings& settings, Mode mode) : context(settings), worker(context, mode) {}

  /// Zeroed memory of either kind.
  [[nodiscard]] Region memory(Memory kind, std::size_t size, Access access = Access::read_write);
  /// The same, holding the pattern for `seed`.
  [[nodiscard]] Region filled(Memory kind, std::size_t size, std::uint64_t seed, Access access = Access::read_write);
  /// Imports the key of another side's region or grant.
  [[nodiscard]] RemoteRegion import(const Region& region) const { return context.import_key(region.key()); }
  [[nodiscard]] RemoteRegion import(const Grant& grant) const { return context.import_key(grant.key()); }

  Context context;
  Worker worker;
  Endpoint peer;  ///< The way to `Pair::b`; for `b` itself, the way to `a`.
};

/// A further side, connected to `Pair::b`.
struct Guest : Side {
  using Side::Side;
  Endpoint at_b;  ///< How `b` reaches it.
};

/// `a` has connected to `b` when a test starts. Use it as
/// `using Flush = Pair; TEST_P(Flush, ...) { ... } WEFT_ON_EVERY_LINK(Flush);`
class Pair : public ::testing::TestWithParam<Link> {
 protected:
  void SetUp() override { connect({}); }

  /// Starts afresh, with these settings on both sides or on each. Regions from `memory` must be gone by then.
  void connect(const Settings& both) { connect(both, both); }
  void connect(const Settings& for_a, const Settings& for_b);
  /// Connects one more side to `b`. To put it on another lane, allow that lane in its settings and in `b`'s.
  Guest& add_peer(const Settings& settings = {});
  /// Only this test's lane, then `extra`.
  [[nodiscard]] static Settings on_lane(const Settings& extra = {});

  [[nodiscard]] static const std::string& lane() { return GetParam().lane; }
  /// One that is not this test's: a network for shm, and shm for a network.
  [[nodiscard]] static std::string other_lane() { return lane() == "shm" ? "tcp" : "shm"; }
  [[nodiscard]] static Mode mode() { return GetParam().mode; }

  /// Drives every worker until `condition` holds. False at the deadline.
  [[nodiscard]] bool eventually(const std::function<bool()>& condition) const;
  /// Makes a round trip each way between `a` and `b`, so that what either had sent is handled and answered.
  /// A future that is still not ready after this is waiting for something else.
  void settle() const;
  /// Lets `a` and `b` work a little: inline workers get `steps` turns each, and threaded ones a short time.
  void advance(int steps) const;

  std::unique_ptr<Side> a;
  std::unique_ptr<Side> b;
  Listener listener;  ///< `b`'s.

 private:
  void await_rails() const;

  std::deque<Guest> guests_;
};

/// Sums the rows whose protocol and route start with these words: `used(metrics, "rendezvous").bytes`.
ProtocolMetrics used(const Metrics& metrics, std::string_view protocol, std::string_view route = {});
/// How many paths have carried a chunk.
std::size_t paths_used(const Metrics& metrics);
/// All rows, for a failure message.
std::string describe(const Metrics& metrics);

}  // namespace weft::test

#define WEFT_ON_LINKS(suite, chosen) \
  INSTANTIATE_TEST_SUITE_P(Lanes, suite, ::testing::ValuesIn(chosen), ::weft::test::link_name)
#define WEFT_ON_EVERY_LINK(suite) WEFT_ON_LINKS(suite, ::weft::test::all_links())

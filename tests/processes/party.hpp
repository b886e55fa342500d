// The two ends of a connection between processes: the test is the host, and its children visit.
#pragma once

#include "processes/child.hpp"
#include "support/comes_true.hpp"
#include "support/traffic.hpp"

#include <functional>
#include <string>

namespace weft::test {

/// A suite whose parameter is the lane.
class Processes : public ::testing::TestWithParam<std::string> {
 protected:
  [[nodiscard]] static const std::string& lane() { return GetParam(); }
  /// `extra`, on this test's lane alone.
  [[nodiscard]] static Settings on_lane(Settings extra = {}) { return extra.set("transports", lane()); }
};

inline std::string lane_name(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

class Host : public Side {
 public:
  explicit Host(const Settings& settings, Mode mode = Mode::threaded);

  /// Tells a child's `Visitor` where to connect, with the host's settings or with these.
  void invite(const Channel& child) const { invite(child, settings_); }
  void invite(const Channel& child, const Settings& settings) const;
  /// Invites and accepts it. `peer` is then the way to it.
  Endpoint admit(const Channel& child) { return admit(child, settings_); }
  Endpoint admit(const Channel& child, const Settings& settings);

  Listener listener;

 private:
  Settings settings_;
};

/// Connects when the parent invites it.
struct Visitor : Side {
  explicit Visitor(const Channel& parent, Mode mode = Mode::threaded);
};

void tell_settings(const Channel& channel, const Settings& settings);
Settings hear_settings(const Channel& channel);

template <class Enum>
void tell_choice(const Channel& channel, Enum choice) {
  channel.tell(std::to_string(static_cast<int>(choice)));
}
template <class Enum>
Enum hear_choice(const Channel& channel) {
  return static_cast<Enum>(std::stoi(channel.hear()));
}

/// Passes a key as text. ThreadSanitizer cannot follow an order that runs through another process, so this also
/// catches up with the owner's worker. For the same reason, `catch_up` before looking at what a peer says it wrote.
void tell_key(const Channel& channel, const Side& owner, const Key& key);
RemoteRegion hear_key(const Channel& channel, const Side& importer);

/// How long a test watches for something that must not happen.
inline constexpr auto a_while = 100ms;

}  // namespace weft::test

#define WEFT_ON_EVERY_LANE(suite) \
  INSTANTIATE_TEST_SUITE_P(Lanes, suite, ::testing::ValuesIn(::weft::test::all_lanes()), ::weft::test::lane_name)

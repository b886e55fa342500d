// Which protocol and route the commands report.
#include "common/way.hpp"

#include <gtest/gtest.h>

namespace weft::apps {
namespace {

TEST(WayTaken, HasARouteThoughThisSidesShareTookTwo) {
  Metrics after;
  for (const auto& [route, bytes] : {std::pair{"", 10U}, {"verbs 1 path", 3U}, {"verbs 4 paths", 7U}}) {
    ProtocolMetrics& row = after.protocols.emplace_back();
    row.protocol = "rendezvous read";
    row.route = route;
    row.bytes = bytes;
  }
  EXPECT_EQ(way_taken({}, after).route, "verbs 4 paths");
  EXPECT_EQ(way_taken(after, after).protocol, "");
}

}  // namespace
}  // namespace weft::apps

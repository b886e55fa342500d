// Registering a transport is all that it takes: the settings, `weft info`, the handshake and the protocols then use it.
#include "conformance/example_transport.hpp"
#include "support/traffic.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using ::testing::HasSubstr;

std::string lane_of(const Endpoint& peer) { return peer.metrics().paths.at(0).lane; }

class RegisteredTransport : public ::testing::Test {
 protected:
  RegisteredTransport() { register_example_transport(); }
  ~RegisteredTransport() override { example_declines_at = ExampleStep::none; }

  /// Gives the outcome at the connecting side.
  Result<Endpoint> connect(const Settings& connecting, const Settings& listening) {
    a = std::make_unique<Side>(connecting, Mode::inline_progress);
    b = std::make_unique<Side>(listening, Mode::inline_progress);
    const Listener listener = b->worker.listen("127.0.0.1:0");
    Result<Endpoint> outcome = wait(a->worker.connect(listener.address()));
    if (outcome) {
      a->peer = *outcome;
      b->peer = must(listener.accept());
    }
    return outcome;
  }
  Result<Endpoint> connect(const Settings& both) { return connect(both, both); }

  std::unique_ptr<Side> a;
  std::unique_ptr<Side> b;
};

TEST_F(RegisteredTransport, IsSurveyedAndNamedByTheSetting) {
  const auto row_with = [](const char* transports) {
    const std::vector<TransportInfo> rows = Context{{{"transports", transports}}}.transports();
    return rows.at(static_cast<std::size_t>(std::ranges::find(rows, "example", &TransportInfo::name) - rows.begin()));
  };
  EXPECT_THAT(row_with("Example").details, ::testing::ElementsAre("reaches the workers of this thread"));
  EXPECT_THAT(row_with("tcp").details, ::testing::Contains(HasSubstr("fix: add example to WEFT_TRANSPORTS")));
  EXPECT_TRUE(fails(attempt([&] { row_with("udp"); }), Errc::invalid_setting, "example"));
}

TEST_F(RegisteredTransport, CarriesMessagesPutsAndReads) {
  ASSERT_TRUE(succeeds(connect({{"transports", "example,tcp"}})));
  EXPECT_EQ(lane_of(a->peer), "example");
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(delivers(b->peer, a->worker));

  const Region source = a->filled(Memory::heap, large_size, 1);
  const Region target = b->memory(Memory::heap, large_size);
  const Region copy = a->memory(Memory::allocated, large_size);
  must(a->peer.put(source, a->import(target)));
  must(a->peer.flush());
  must(a->peer.read(copy, a->import(target)));
  EXPECT_TRUE(holds(copy.bytes(), 1));
  EXPECT_THAT(a->peer.metrics().protocols,
              ::testing::Contains(::testing::Field(&ProtocolMetrics::route, "example copy")));
  EXPECT_TRUE(succeeds(a->peer.close()));
}

TEST_F(RegisteredTransport, GivesWayToOneThatIsEarlierInTheRegistry) {
  ASSERT_TRUE(succeeds(connect({{"transports", "example,shm"}})));
  EXPECT_EQ(lane_of(a->peer), "shm");
  EXPECT_EQ(lane_of(b->peer), "shm");
}

TEST_F(RegisteredTransport, IsPassedOverIfOneSideLeavesItOut) {
  ASSERT_TRUE(succeeds(connect({{"transports", "example,tcp"}, {"fallback", "error"}}, {{"transports", "tcp"}})));
  EXPECT_EQ(lane_of(a->peer), "tcp");
  EXPECT_TRUE(fails(connect({{"transports", "example"}}, {{"transports", "tcp"}}), Errc::unreachable,
                    "No example: one side's WEFT_TRANSPORTS leaves it out."));
}

TEST_F(RegisteredTransport, MayDeclineAtAnyStepAndBothSidesLearnWhy) {
  for (const ExampleStep step :
       {ExampleStep::start, ExampleStep::offer, ExampleStep::answer, ExampleStep::confirm, ExampleStep::complete}) {
    SCOPED_TRACE(static_cast<int>(step));
    example_declines_at = step;
    ASSERT_TRUE(succeeds(connect({{"transports", "example,tcp"}, {"log", "off"}})));
    for (const Side* side : {a.get(), b.get()}) {
      EXPECT_THAT(side->peer.explain(), ::testing::ContainsRegex("tcp stands in for example.*told it to decline"));
      EXPECT_EQ(side->peer.metrics().fallbacks, 1U);
    }
    EXPECT_TRUE(delivers(a->peer, b->worker));

    const Settings lenient{{"transports", "example,tcp"}, {"log", "off"}};
    const Settings strict = Settings{lenient}.set("fallback", "error");
    EXPECT_TRUE(fails(connect(strict, lenient), Errc::fallback_forbidden, "told it to decline"));
    EXPECT_TRUE(fails(connect(lenient, strict), Errc::fallback_forbidden, "told it to decline"));
    EXPECT_TRUE(fails(connect({{"transports", "example"}, {"log", "off"}}), Errc::unreachable, "told it to decline"));
  }
}

}  // namespace
}  // namespace weft::test

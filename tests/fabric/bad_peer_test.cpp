// One rail, whose peer is played by hand and sends what Weft never would. Only on the double, which has no network.
#include "fabric/support.hpp"
#include "transports/fabric/rail.hpp"
#include "transports/lane_fixture.hpp"

namespace weft::detail::fabric {
namespace {

class BadFabricPeer : public LaneFixture, ControlChannel, failover::PacketPool {
 protected:
  struct Owner final : RailOwner {
    Owner(const Environment& its_environment, ControlChannel& channel, failover::PacketPool& pool)
        : RailOwner(its_environment, channel, pool) {}
    void on_rail_changed() override {}
    void report_change() override {}
    void fail(const Error& cause) override { failure = cause; }
    Error failure;
  };

  void SetUp() override {
    const std::string provider = config.fabric_provider.value_or("");
    const std::vector<Device> devices = provider.empty() ? std::vector<Device>{} : find_devices(provider, false);
    if (test::libfabric_symbol("simulated_libfabric_cut") == nullptr) GTEST_SKIP() << "this needs the double";
    Environment own = environment;
    own.transport_state = &stations;
    owner.emplace(own, static_cast<ControlChannel&>(*this), static_cast<failover::PacketPool&>(*this));
    owner->sink = &heard;
    rail.emplace(*owner, RailEnds{}, devices.front());
    rail->restart();
    ASSERT_TRUE(run_until([&] { return rail->station() != nullptr; }));
  }
  bool is_refused(ControlType type, Bytes body) { return rail->on_control(type, 1, body) != nullptr; }
  bool is_refused(const MessageHead& head, Bytes packet) {
    static_cast<StationClient&>(*rail).on_message(head, packet);
    return std::exchange(owner->failure, {}).code() == Errc::protocol_error;
  }

  RecordingSink heard;
  Stations stations;
  std::optional<Owner> owner;
  std::optional<Rail> rail;

 private:
  void flush_soon() noexcept override {}
  void set_link(failover::PacketLink* /*link*/) override {}
  std::byte* append_control(std::uint32_t /*type*/, std::size_t /*size*/) override { return said_.data(); }
  failover::Packet& allocate() override { throw std::bad_alloc{}; }
  void release(failover::Packet& /*packet*/) noexcept override {}

  std::array<std::byte, failover::max_record> said_{};
};

TEST_F(BadFabricPeer, MalformedControlMessagesAreRefused) {
  Greeting endless;
  endless.address.bytes.fill('x');
  EXPECT_TRUE(is_refused(ControlType::greeting, bytes_of(endless)));
  EXPECT_TRUE(is_refused(ControlType::greeting, bytes_of(Greeting{.address = {.size = 128}})));
  EXPECT_TRUE(is_refused(ControlType::greeting, bytes_of(Greeting{}).first(sizeof(Greeting) - 1)));
  EXPECT_TRUE(is_refused(ControlType::borrow, bytes_of(Handle{}).first(15)));
  EXPECT_TRUE(is_refused(ControlType::marked, bytes_of(MarkedChunk{.key = {}, .slot = Mark::slots})));
  EXPECT_TRUE(is_refused(ControlType{99}, bytes_of(Handle{})));
  EXPECT_TRUE(is_refused(ControlType::offer, bytes_of(KeyLoan{.handle = {}, .refusal = Refusal{99}})));
  EXPECT_TRUE(is_refused(ControlType::loan, bytes_of(KeyLoan{}))) << "nobody has asked for it";

  EXPECT_FALSE(is_refused(ControlType::greeting, bytes_of(Greeting{.address = {.size = 3}, .is_card = 1})));
  EXPECT_TRUE(is_refused(ControlType::greeting, bytes_of(Greeting{}))) << "a second one in the same epoch";
  ASSERT_TRUE(run_until([&] { return !rail->failure().empty(); }));
  EXPECT_THAT(rail->failure(), ::testing::HasSubstr("cannot use the peer's address"));
}

TEST_F(BadFabricPeer, PacketsAndAcknowledgementsBeyondTheWindowEndTheConnection) {
  const std::uint64_t packet = 0;
  EXPECT_FALSE(is_refused({.number = MessageHead::window - 1}, bytes_of(packet)));
  EXPECT_TRUE(is_refused({.number = MessageHead::window}, bytes_of(packet)));
  EXPECT_TRUE(is_refused({.taken = 1}, {}));
  EXPECT_EQ(heard.frames.size(), 1U);
}

}  // namespace
}  // namespace weft::detail::fabric

// Connecting to the far end, and transfers whose two sides are checked on their own hosts.
#include "rdma/support/two_hosts.hpp"

#include "rdma/support/orders.hpp"

#include <iostream>
#include <sstream>

namespace weft::test {
namespace {

Settings over_verbs(const Settings& extra) {
  // An emulated processor would take seconds to stretch a secret.
  Settings settings{{"transports", "verbs"}, {"connect_timeout", "25s"}, {"allow", "anyone"}};
  for (const auto& [name, value] : extra.entries()) settings.set(name, value);
  return settings;
}

}  // namespace

void TwoHosts::SetUp() {
  if (server_host().empty()) GTEST_SKIP() << "it needs a second host: run --serve there, and give --peer here";
  limit_cards({});
}

void TwoHostsInRig::SetUp() {
  TwoHosts::SetUp();
  if (!IsSkipped() && !is_in_rig()) GTEST_SKIP() << "links are changed only in the guests of tools/soft-roce";
}

void TwoHosts::TearDown() {
  if (IsSkipped()) return;
  if (HasFailure() && near && peer()) std::cout << peer().explain() << describe(peer().metrics());
  mend_all_faults();
  order("mend");
  // It may be in any state.
  if (HasFailure()) order("kill");
}

Result<void> TwoHosts::try_connect(const Settings& here, const Settings& there) {
  std::ostringstream start;
  const Settings far_settings = over_verbs(there);
  for (const auto& [name, value] : far_settings.entries()) start << ' ' << name << ' ' << value;
  std::string port;
  std::string memory_key;
  std::string word_key;
  std::istringstream{order("start" + start.str())} >> port >> memory_key >> word_key;
  signals_ = 0;

  local = {};
  near.emplace(over_verbs(here), Mode::inline_progress);
  local = near->memory(Memory::heap, far_memory_size);
  far_memory = near->context.import_key(memory_key);
  far_word = near->context.import_key(word_key);
  const Result<Endpoint> connected = wait(near->worker.connect(server_host() + ':' + port));
  if (!connected) return connected.failure();
  near->peer = *connected;
  return {};
}

void TwoHosts::connect(const Settings& both) {
  try_connect(both, both).value();
  if (!is_in_rig()) return;
  if (const auto outcome = all_rails_come_up(); !outcome) throw std::runtime_error(outcome.message());
}

bool TwoHosts::eventually(const std::function<bool()>& condition) const { return drive_until(near->worker, condition); }

::testing::AssertionResult TwoHosts::all_rails_come_up() const {
  const std::map<std::string, std::size_t> all{{rig_rail_name(0), 2}, {rig_rail_name(1), 2}};
  if (eventually([&] { return queue_pairs_up(peer().metrics()) == all; })) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "some paths stay down:\n" << describe(peer().metrics());
}

std::string TwoHosts::order(const std::string& text) const {
  return give_order(troubled_rail_ == 0 ? other_guest(1) : server_host(), text);
}

void TwoHosts::change(Fault fault, End end, int rail, bool is_on) {
  if (fault != Fault::deaf) troubled_rail_ = rail;
  if (end == End::near) return set_fault(fault, rail, is_on);
  order("fault " + std::to_string(static_cast<int>(fault)) + ' ' + std::to_string(rail) + (is_on ? " 1" : " 0"));
}

void TwoHosts::prepare(Verb verb) {
  ++seed_;
  if (verb == Verb::put) fill(local.bytes(), seed_);
  order((verb == Verb::put ? "expect " : "fill ") + std::to_string(seed_));
}

Future<void> TwoHosts::start(Verb verb) const {
  if (verb == Verb::read) return peer().read(local, far_memory);
  return peer().put(local, far_memory, Signal::add(far_word), Completion::visible_at_target);
}

bool TwoHosts::is_complete(Verb verb) const {
  if (verb == Verb::put) return order("holds " + std::to_string(seed_)) == "yes";
  return static_cast<bool>(holds(local.bytes(), seed_));
}

::testing::AssertionResult TwoHosts::finishes(Verb verb, Future<void>& transfer) {
  if (auto outcome = succeeds(transfer); !outcome) return outcome << " (the " << name_of(verb) << ")";
  if (verb == Verb::read) return holds(local.bytes(), seed_);
  if (const std::string verdict = order("verdict"); verdict != "yes") {
    return ::testing::AssertionFailure() << "when the signal came, " << verdict;
  }
  if (const std::string count = order("word"); count != std::to_string(++signals_)) {
    return ::testing::AssertionFailure() << signals_ << " signals counted as " << count;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult TwoHosts::puts_and_reads() {
  for (const Verb verb : all_verbs) {
    prepare(verb);
    Future<void> transfer = start(verb);
    if (auto outcome = finishes(verb, transfer); !outcome) return outcome;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult TwoHosts::echoes() {
  Sends sends;
  for (const std::size_t size : {std::size_t{100}, 100 * KiB}) {
    sends.add(peer(), Tag{size}, size, ++seed_);
    if (auto outcome = receives(near->worker, Tag{size}, size, seed_); !outcome) return outcome;
  }
  return sends.finish();
}

void TwoHosts::start_and_choke(Verb verb, int rail, Future<void>& transfer) {
  // The first use of a key or a path needs frames, which the choke might hold up. This read gives each path one chunk,
  // and those wait alike, so it tells no path from another.
  must(peer().read(local.slice(0, 512 * KiB), far_memory.slice(0, 512 * KiB)));
  prepare(verb);
  begin(Fault::choked, sender_of(verb), rail);
  const std::uint64_t before = traffic_on(rail);
  transfer = start(verb);
  ASSERT_TRUE(eventually([&] {
    if (traffic_on(rail) > before + 32 * KiB) return true;
    // A rail that happened to look slow is passed over for a while.
    if (transfer.ready() && finishes(verb, transfer)) {
      prepare(verb);
      transfer = start(verb);
    }
    return false;
  }));
}

void TwoHosts::expect_kill_to_fail_everything() {
  Bytes buffer(8);
  Future<Message> receive = peer().receive(Tag{1}, buffer);
  Future<void> closed = peer().closed();
  // Far more than the paths take at a time, and this worker stands still until the peer is dead.
  std::vector<Future<void>> reads(64);
  for (Future<void>& read : reads) read = start(Verb::read);
  Future<void> put = start(Verb::put);
  near->worker.progress();
  order("kill");

  for (Future<void>* future : {&reads.back(), &put, &closed}) EXPECT_TRUE(fails(*future, Errc::peer_lost));
  EXPECT_TRUE(fails(receive, Errc::peer_lost));
  for (Future<void>& read : reads) EXPECT_TRUE(read.wait_for(patience));
  EXPECT_TRUE(fails(start(Verb::read), Errc::peer_lost));
}

}  // namespace weft::test

// `weft block`: what an acknowledgement means, and what bad, dead and stalled clients can do to the others.
#include <sys/syscall.h>

#include <future>

#include "block/client.hpp"
#include "samples/fixtures.hpp"
#include "support/wait.hpp"

namespace weft::test {
namespace {

using apps::block::Client;
using apps::block::Extent;
using apps::block::Operation;

constexpr std::uint64_t block_size = 4096;
constexpr std::uint64_t disk_size = 4 * MiB;
constexpr std::uint64_t queue_depth = 8;

class Block : public ::testing::Test {
 protected:
  void start(Words flags = {}, CallGate* through = nullptr) {
    flags.insert(flags.begin(), {"block", "serve", disk, "--size", "4M"});
    server.emplace(flags, Variables{}, through);
  }
  [[nodiscard]] std::unique_ptr<Client> connect() const {
    return std::make_unique<Client>(context, server->address, queue_depth, block_size);
  }
  [[nodiscard]] std::size_t open_files() {
    const std::string folder = "/proc/" + std::to_string((*server)->pid()) + "/fd";
    return static_cast<std::size_t>(std::distance(std::filesystem::directory_iterator{folder}, {}));
  }

  /// A block's number is also the id of its request, and the seed of its content.
  static std::span<std::byte> memory_for(const Client& client, std::uint64_t block) {
    return client.memory().subspan(block % queue_depth * block_size, block_size);
  }
  static void submit(const Client& client, Operation operation, std::uint64_t block) {
    operation == Operation::write ? fill(memory_for(client, block), block) : clear(memory_for(client, block));
    const Extent extent{block * block_size, block % queue_depth * block_size, block_size};
    client.submit(block, operation, {&extent, 1});
  }
  /// The next answer must be for this block. Gives its error.
  static std::string answer_for(Client& client, std::uint64_t block) {
    const Client::Answer answer = client.next(patience).value();
    EXPECT_EQ(answer.id, block);
    return answer.error;
  }
  static void expect_stored(Client& client, std::uint64_t block) {
    submit(client, Operation::read, block);
    EXPECT_EQ(answer_for(client, block), "");
    EXPECT_TRUE(holds(memory_for(client, block), block));
  }
  static void expect_served(Client& client, std::uint64_t block) {
    submit(client, Operation::write, block);
    EXPECT_EQ(answer_for(client, block), "");
    expect_stored(client, block);
  }

  ScratchFolder scratch;
  const std::string disk = scratch.path() + "/disk";
  CallGate gate{{SYS_fdatasync}};
  std::optional<SampleServer> server;
  Context context;
};

TEST_F(Block, TheLoadClientVerifiesAndPrintsItsFigures) {
  start();
  for (const std::string lane : {"shm", "tcp"}) {
    const Finished run = weft_command(
        "block load --clients 12 --depth 2 --blocks 5 --span 1M --writes 50 --seconds 0.05 " + server->address,
        {"WEFT_TRANSPORTS=" + lane, "WEFT_SPIN=0"});
    ASSERT_TRUE(ran_cleanly(run));
    EXPECT_THAT(run.out,
                ::testing::ContainsRegex("\nall +[0-9]+ IOPS +[0-9.]+ MB/s +p50 [0-9.]+ us +p99 [0-9.]+ us\n"));
  }
  EXPECT_THAT(server->stop().out, ::testing::HasSubstr(" 0 refused or failed"));
}

TEST_F(Block, TheLoadClientNoticesWrongData) {
  start();
  Program load{weft_path(), "block load --clients 1 --depth 1 --span 4k --writes 0 --seconds 100 " + server->address};
  comes_true([&] { return content_of(disk).find_first_not_of('\0') < block_size; });
  std::fstream{disk} << std::string(2 * block_size, '\0');
  EXPECT_TRUE(refused(load.finish(), "is not what was written"));
}

TEST_F(Block, RepliesOnlyAfterASyncThatBeganAfterTheWrite) {
  if (!CallGate::is_available()) GTEST_SKIP() << "this system has no seccomp notifications";
  start({"--threads", "1"}, &gate);
  const auto client = connect();
  const auto await_in_file = [&](std::uint64_t block) {
    ASSERT_TRUE(comes_true([&] {
      EXPECT_FALSE(client->next(1ms)) << "a reply came before its sync";
      std::string bytes(block_size, '\0');
      std::ifstream{disk}.seekg(static_cast<std::streamoff>(block * block_size)).read(bytes.data(), block_size);
      return bytes == patterned_text(block_size, block);
    }));
  };
  gate.hold(SYS_fdatasync);
  submit(*client, Operation::write, 0);
  await_in_file(0);
  gate.await_held();
  for (std::uint64_t block = 1; block < 6; ++block) submit(*client, Operation::write, block);
  for (std::uint64_t block = 1; block < 6; ++block) await_in_file(block);
  expect_stored(*client, 0);  // Reads go on meanwhile.

  gate.hold(SYS_fdatasync);
  gate.release();
  EXPECT_EQ(answer_for(*client, 0), "");
  gate.await_held();
  expect_stored(*client, 0);  // Its answer is the next: the first sync has not counted for the later writes.
  gate.release();
  for (std::uint64_t block = 1; block < 6; ++block) EXPECT_EQ(client->next(patience).value().error, "");
  EXPECT_EQ(gate.calls().size(), 2) << "the five share a sync";
}

TEST_F(Block, AfterAFailedSyncNoWriteIsAcknowledged) {
  if (!CallGate::is_available()) GTEST_SKIP() << "this system has no seccomp notifications";
  start({}, &gate);
  const auto client = connect();
  expect_served(*client, 0);
  gate.hold(SYS_fdatasync);
  auto failing = std::async(std::launch::async, [&] { gate.release(EIO); });
  for (const std::uint64_t block : {1, 2}) {
    submit(*client, Operation::write, block);
    EXPECT_EQ(answer_for(*client, block), "cannot sync the file: Input/output error");
  }
  failing.get();
  expect_stored(*client, 0);
  EXPECT_THAT(server->stop().err, ::testing::HasSubstr("a sync failed"));
}

TEST_F(Block, AcknowledgedWritesSurviveAKill) {
  start();
  auto client = connect();
  std::vector<std::uint64_t> acknowledged;
  for (std::uint64_t block = 0; block < queue_depth; ++block) submit(*client, Operation::write, block);
  while (acknowledged.size() < 100) {
    const Client::Answer answer = client->next(patience).value();
    ASSERT_EQ(answer.error, "");
    acknowledged.push_back(answer.id);
    submit(*client, Operation::write, answer.id + queue_depth);
  }
  (*server)->kill();
  const auto take_the_rest = [&] {
    for (;;) acknowledged.push_back(client->next(patience).value().id);
  };
  EXPECT_TRUE(fails(attempt(take_the_rest), Errc::peer_lost));

  start();
  client = connect();
  for (const std::uint64_t block : acknowledged) expect_stored(*client, block);
}

TEST_F(Block, RefusesBadRequestsAndServesOn) {
  start();
  const auto client = connect();
  fill(client->memory(), 1);
  const Extent good{0, 0, 8};
  const std::vector<std::tuple<Operation, std::vector<Extent>, std::string>> cases{
      {Operation{9}, {good}, "neither read nor write"},
      {Operation::write, {}, "1 to 256 extents"},
      {Operation::write, std::vector(257, good), "1 to 256 extents"},
      {Operation::write, {good, {0, 0, 0}}, "empty"},
      {Operation::write, {good, {disk_size - 1, 0, 2}}, "past the end of the disk"},
      {Operation::read, {{~0ULL, 0, 2}}, "past the end of the disk"},
      {Operation::write, {good, {0, ~0ULL, 2}}, "not in the client's memory"},
      {Operation::write, {good, {8, 0, block_size}}, "larger than the client announced"},
  };
  for (const auto& [operation, extents, complaint] : cases) {
    client->submit(7, operation, extents);
    EXPECT_THAT(answer_for(*client, 7), ::testing::HasSubstr(complaint));
  }
  EXPECT_THAT(attempt([&] { return Client{context, server->address, 257, 1}.disk_size(); }).message(),
              ::testing::HasSubstr("1 to 256 requests"));

  const Worker worker{context};
  const apps::block::Request borrowed{1, 7, Operation::write};  // With the first client's session.
  for (const std::size_t size : {sizeof borrowed, std::size_t{3}}) {
    const Endpoint stranger = must(worker.connect(server->address));
    must(stranger.send_active(apps::block::request_message, {&borrowed, size}, {&good, sizeof good}));
    EXPECT_TRUE(succeeds(stranger.closed()));
  }
  EXPECT_TRUE(content_of(disk) == std::string(disk_size, '\0'));
  expect_served(*client, disk_size / block_size - 1);
  server->stop();
}

TEST_F(Block, RefusesAFileThatItCannotServe) {
  const std::string serve = "block serve --listen 127.0.0.1:0 " + disk;
  EXPECT_TRUE(refused(weft_command(serve), "give --size"));
  start();
  EXPECT_TRUE(refused(weft_command(serve), "another server has"));
  server->stop();
  EXPECT_TRUE(refused(weft_command(serve + " --size 1M"), "never resized"));
  EXPECT_EQ(std::filesystem::file_size(disk), disk_size);
}

TEST_F(Block, ClientsThatAreStoppedOrKilledHarmNoOtherAndLeakNothing) {
  start();
  const auto client = connect();
  expect_served(*client, 0);
  const std::size_t files_before = open_files();
  for (const std::string lane : {"shm", "tcp"}) {
    const std::string part = lane == "shm" ? "1M" : "2M";
    const std::string before = content_of(disk);
    Program load{weft_path(),
                 "block load --clients 2 --span 1M --seconds 100 --offset " + part + ' ' + server->address,
                 {"WEFT_TRANSPORTS=" + lane}};
    ASSERT_TRUE(comes_true([&] { return content_of(disk) != before; }));
    ::kill(load.pid(), SIGSTOP);
    expect_served(*client, 1);
    EXPECT_GT(open_files(), files_before);
    load.kill();
    expect_served(*client, 2);
    EXPECT_TRUE(comes_true([&] { return open_files() <= files_before; })) << lane;
  }
  server->stop();
}

TEST_F(Block, DismissesAClientThatStallsARequest) {
  start({"--patience", "0.5"});
  context = Context{Settings{{"transports", "tcp"}}};
  const std::size_t files_before = open_files();
  const auto client = connect();
  submit(*client, Operation::write, 0);  // Nothing drives its worker from here on.
  EXPECT_TRUE(comes_true([&] { return open_files() <= files_before; }));
  EXPECT_THAT(server->stop().out, ::testing::HasSubstr("0 writes in 0 syncs, 1 refused or failed"));
}

}  // namespace
}  // namespace weft::test

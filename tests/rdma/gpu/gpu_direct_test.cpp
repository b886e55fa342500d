// GPUDirect on simulated cards and GPUs. This thread's own reads play a running kernel, which sees a card's writes only
// once they have been flushed.
#include "gpu/support/cuda.hpp"
#include "rdma/support/verbs_pair.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

namespace weft::test {
namespace {

class GpuBytes {
 public:
  explicit GpuBytes(std::size_t size, std::uint64_t seed = 0, int gpu = 0) : size_(size), gpu_(gpu) {
    const OnGpu on_gpu{gpu};
    WEFT_CUDA_CALL(cuMemAlloc, &address_, size);
    seed != 0 ? fill(bytes(), seed) : clear(bytes());
  }
  GpuBytes(const GpuBytes&) = delete;
  GpuBytes& operator=(const GpuBytes&) = delete;
  ~GpuBytes() {
    const OnGpu on_gpu{gpu_};
    WEFT_TRY_CUDA(cuMemFree, address_);
  }
  [[nodiscard]] std::span<std::byte> bytes() const { return {reinterpret_cast<std::byte*>(address_), size_}; }

 private:
  CUdeviceptr address_ = 0;
  std::size_t size_;
  int gpu_;
};

/// The thread that has made a registration holds it for a moment longer.
bool is_registering() {
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    if (std::string name; std::ifstream{task.path() / "comm"} >> name && name == "weft-register") return true;
  }
  return false;
}

class SimulatedGpuDirect : public SimulatedPair {
 protected:
  static constexpr std::size_t size = MiB, one_chunk = 32 * KiB;

  void SetUp() override {
    SimulatedPair::SetUp();
    if (IsSkipped()) return;
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    if (std::getenv("SIMULATED_CUDA_RDMA") == nullptr || std::getenv("SIMULATED_CUDA_OPEN") == nullptr)
      GTEST_SKIP() << "it needs the simulated CUDA driver, with SIMULATED_CUDA_RDMA=1 and SIMULATED_CUDA_OPEN=1";
    ASSERT_EQ(why_no_gpu(), "");
    simulated_verbs::change([](simulated_verbs::Fabric& fabric) {
      fabric.liberties = {.hides_gpu_writes = true, .reads_pass_relaxed_writes = true};
    });
  }
  static void change_cards(const std::function<void(simulated_verbs::Card&)>& edit) {
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) { std::ranges::for_each(fabric.cards, edit); });
  }
  /// One path, so that a first run has set up all that a second needs.
  void connect_one_path(Settings settings = {}) { connect_rails(settings.set("paths", 1).set("max_rails", 1), 1); }
  /// `a` gets the first card and these partition keys, and `b` the second, as a full member of partition 5.
  void connect_on_infiniband(const decltype(simulated_verbs::Card::pkeys)& pkeys) {
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      for (simulated_verbs::Card& card : fabric.cards) card.is_ethernet = false;
      fabric.cards[0].pkeys = pkeys;
      fabric.cards[1].pkeys = {0x8005};
    });
    const auto on = [](const char* card) {
      return Settings{{"transports", "verbs,tcp"}, {"net_devices", card}, {"paths", "1"}};
    };
    connect_rails(on("sim0"), on("sim1"), 1);
  }
  void read_into(const GpuBytes& memory, const Region& target, std::uint64_t seed) {
    fill(target.bytes(), seed);
    must(a->peer.read(memory.bytes(), a->import(target)));
    EXPECT_TRUE(holds(memory.bytes(), seed));
  }
  [[nodiscard]] std::uint64_t registrations() const {
    return a->worker.metrics().rdma.registrations + b->worker.metrics().rdma.registrations;
  }
  void send_between(std::span<std::byte> from, std::span<std::byte> to, std::uint64_t seed) {
    fill(from, seed);
    Future<Message> received = b->worker.receive(Tag{1}, to);
    Future<void> sent = a->peer.send(Tag{1}, from);
    must(received);
    EXPECT_TRUE(holds(to, seed));
    must(sent);
  }
  void expect_no_fallback() const {
    EXPECT_EQ(a->peer.metrics().fallbacks + b->peer.metrics().fallbacks, 0U) << a->peer.explain() << b->peer.explain();
    EXPECT_EQ(used(a->peer.metrics(), "", "staged").bytes + used(b->peer.metrics(), "", "staged").bytes, 0U);
  }
};

TEST_P(SimulatedGpuDirect, APutThatHasSucceededIsVisibleWithNoHelpFromTheTarget) {
  connect_one_path();
  const Region local = a->memory(Memory::heap, size);
  for (const Access access : {Access::read_write, Access::write}) {
    const GpuBytes memory{size};
    const Region target = b->context.register_memory(memory.bytes(), access);
    must(a->peer.put(local, a->import(target)));
    settle();
    fill(local.bytes(), static_cast<std::uint64_t>(access));
    Future<void> put = a->peer.put(local, a->import(target));
    ASSERT_TRUE(drive_until(a->worker, [&] { return put.ready(); }));
    EXPECT_TRUE(succeeds(put));
    EXPECT_TRUE(holds(memory.bytes(), static_cast<std::uint64_t>(access)));
  }
  expect_no_fallback();
}

TEST_P(SimulatedGpuDirect, ANoteTakesOneTripAndFindsItsDataVisible) {
  const auto on = [](const char* card) {
    return Settings{{"transports", "verbs,tcp"}, {"net_devices", card}, {"paths", "1"}};
  };
  connect_rails(on("sim0"), on("sim1"), 1);
  const GpuBytes source{one_chunk, 1}, memory{one_chunk};
  const Region local = a->context.register_memory(source.bytes());
  const Region target = b->context.register_memory(memory.bytes(), Access::write);
  must(a->peer.put(local, a->import(target)));
  settle();

  // With no way back, the sender's own flush is not served.
  fill(source.bytes(), 2);
  simulated_verbs::change([](simulated_verbs::Fabric& fabric) { fabric.routes[1][0].is_open = false; });
  Future<Note> note = b->worker.next_note();
  Future<void> put = a->peer.put(local, a->import(target), Signal::note(7));
  a->worker.progress();
  const std::uint64_t reads = simulated_verbs::usage().requests[IBV_WR_RDMA_READ];
  ASSERT_TRUE(drive_until(b->worker, [&] { return note.ready(); }));
  EXPECT_TRUE(holds(memory.bytes(), 2));
  EXPECT_EQ(simulated_verbs::usage().requests[IBV_WR_RDMA_READ], reads + 1) << "the target's card reads its GPU";
  simulated_verbs::change(
      [](simulated_verbs::Fabric& fabric) { fabric.cards[0].is_up = fabric.cards[1].is_up = false; });
  EXPECT_EQ(must(note).id(), 7U);
  EXPECT_TRUE(succeeds(put));
}

TEST_P(SimulatedGpuDirect, AReadIntoGpuMemoryIsFlushedThroughItsCard) {
  connect_one_path();
  const Region target = b->filled(Memory::heap, one_chunk, 1);
  const GpuBytes memory{one_chunk};
  must(a->peer.read(memory.bytes(), a->import(target)));
  fill(target.bytes(), 2);
  const std::uint64_t reads = simulated_verbs::usage().requests[IBV_WR_RDMA_READ];
  must(a->peer.read(memory.bytes(), a->import(target)));
  EXPECT_TRUE(holds(memory.bytes(), 2));
  EXPECT_EQ(simulated_verbs::usage().requests[IBV_WR_RDMA_READ], reads + 2);
  expect_no_fallback();
}

TEST_P(SimulatedGpuDirect, ALimitedMemberFlushesInAPartitionOfWhichItIsAFullOne) {
  connect_on_infiniband({0x0005, 0x8006});
  const GpuBytes memory{one_chunk};
  read_into(memory, b->memory(Memory::heap, one_chunk), 1);
  expect_no_fallback();
}

TEST_P(SimulatedGpuDirect, APortThatCannotHearItselfStagesItsReadsAtOnceAndSaysWhy) {
  connect_on_infiniband({0x0005});
  const GpuBytes memory{one_chunk};
  const Region target = b->memory(Memory::heap, one_chunk);
  read_into(memory, target, 1);
  EXPECT_TRUE(fell_back(a->peer, "Make it a full member"));
  EXPECT_LT(simulated_verbs::usage().bytes_sent[1], 2 * one_chunk) << "the bytes move once";
}

TEST_P(SimulatedGpuDirect, TheFlushFollowsAPortToItsNewAddress) {
  connect_on_infiniband({0x8005});
  const GpuBytes memory{one_chunk};
  const Region target = b->memory(Memory::heap, one_chunk);
  read_into(memory, target, 1);
  simulated_verbs::change([](simulated_verbs::Fabric& fabric) { fabric.cards[0].lid = 9; });
  ASSERT_TRUE(eventually([&] {
    const Metrics here = a->peer.metrics(), there = b->peer.metrics();
    return here.paths_lost != 0 && there.paths_lost != 0 && !queue_pairs_up(here).empty() &&
           !queue_pairs_up(there).empty();
  }));
  const std::uint64_t fallbacks = a->peer.metrics().fallbacks;
  read_into(memory, target, 2);
  EXPECT_EQ(a->peer.metrics().fallbacks, fallbacks) << a->peer.explain();
  EXPECT_EQ(used(a->peer.metrics(), "", "staged").bytes, 0U);
}

TEST_P(SimulatedGpuDirect, AReadWhosePortChangesBeforeItsFlushIsNotBlamedOnItsMemory) {
  connect_on_infiniband({0x8005});
  const GpuBytes memory{one_chunk};
  const Region target = b->memory(Memory::heap, one_chunk);
  read_into(memory, target, 1);
  settle();

  // The card completes the read while nobody drives the worker.
  fill(target.bytes(), 2);
  simulated_verbs::change([](simulated_verbs::Fabric& fabric) { fabric.routes[0][1].is_held = true; });
  const simulated_verbs::Usage before = simulated_verbs::usage();
  Future<void> read = a->peer.read(memory.bytes(), a->import(target));
  ASSERT_TRUE(drive_until(a->worker, [&] {
    return simulated_verbs::usage().requests[IBV_WR_RDMA_READ] > before.requests[IBV_WR_RDMA_READ];
  }));
  simulated_verbs::change([](simulated_verbs::Fabric& fabric) { fabric.routes[0][1].is_held = false; });
  ASSERT_TRUE(drive_until(b->worker,
                          [&] { return simulated_verbs::usage().bytes_sent[1] >= before.bytes_sent[1] + one_chunk; }));
  simulated_verbs::change([](simulated_verbs::Fabric& fabric) { fabric.cards[0].lid = 9; });
  must(read);
  EXPECT_TRUE(holds(memory.bytes(), 2));
  EXPECT_THAT(a->peer.explain(), Not(HasSubstr("cannot reach some memory in place")));
}

TEST_P(SimulatedGpuDirect, EitherPortOfACardFlushesForBoth) {
  // Each port in turn is a limited member, which cannot hear itself. Then the other goes down.
  for (const unsigned limited : {0U, 1U}) {
    SCOPED_TRACE(::testing::Message() << "port " << limited + 1 << " is limited");
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      fabric.card_count = 4;
      for (unsigned number = 0; number < 4; ++number) {
        simulated_verbs::Card& card = fabric.cards.at(number);
        card.is_up = true;
        card.is_ethernet = false;
        card.is_second_port = number == 1;
        card.pkeys = {static_cast<std::uint16_t>(number == limited ? 0x0005 : 0x8005)};
      }
    });
    const auto on = [](const char* cards) { return Settings{{"net_devices", cards}, {"paths", "1"}}; };
    connect_rails(on("sim0"), on("sim2,sim3"), 2);
    const GpuBytes memory{size};
    const Region target = b->memory(Memory::heap, size);
    std::uint64_t seed = 0;
    const auto comes_to_read_in_place_from = [&](std::initializer_list<unsigned> cards) {
      return eventually([&] {
        const auto sent = simulated_verbs::usage().bytes_sent;
        const std::uint64_t staged = used(a->peer.metrics(), "", "staged").bytes;
        read_into(memory, target, ++seed);
        const auto has_sent = [&](unsigned card) {
          return simulated_verbs::usage().bytes_sent.at(card) - sent.at(card) >= one_chunk;
        };
        return HasFailure() ||
               (used(a->peer.metrics(), "", "staged").bytes == staged && std::ranges::all_of(cards, has_sent));
      });
    };
    ASSERT_TRUE(comes_to_read_in_place_from({2, 3})) << a->peer.explain();
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      fabric.cards.at(limited).pkeys = {0x8005};
      fabric.cards.at(1 - limited).is_up = false;
    });
    EXPECT_TRUE(comes_to_read_in_place_from({})) << a->peer.explain();
  }
}

TEST_P(SimulatedGpuDirect, TheDriverIsToldToFinishSynchronousCopies) {
  connect_one_path();
  const GpuBytes source{size}, destination{size};
  send_between(source.bytes(), destination.bytes(), 1);
  for (const GpuBytes* memory : {&source, &destination}) {
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    unsigned is_set = 0;
    void* place = &is_set;
    WEFT_CUDA_CALL(cuPointerGetAttributes, 1, &attribute, &place, address_of(memory->bytes().data()));
    EXPECT_EQ(is_set, 1U);
  }
}

TEST_P(SimulatedGpuDirect, RepeatedMessagesRegisterNothingAndAreVisibleOnReceipt) {
  change_cards([](auto& card) { card.binds_windows_on_gpus = true; });
  for (const std::string protocol : {"direct", "read"}) {
    SCOPED_TRACE(protocol);
    connect_one_path({{"rendezvous_protocol", protocol}});
    const GpuBytes source{size}, destination{size};
    send_between(source.bytes(), destination.bytes(), 1);
    const std::uint64_t before = registrations();
    send_between(source.bytes(), destination.bytes(), 2);
    send_between(source.bytes().subspan(3, 13 * KiB), destination.bytes().last(13 * KiB), 3);
    EXPECT_EQ(registrations(), before);
    expect_no_fallback();
  }
}

TEST_P(SimulatedGpuDirect, WithoutWindowsOnGpusOnlyTheBufferThatThePeerReachesIsRegisteredAgain) {
  for (const std::string protocol : {"direct", "read"}) {
    SCOPED_TRACE(protocol);
    connect_one_path({{"rendezvous_protocol", protocol}});
    const GpuBytes source{size}, destination{size};
    send_between(source.bytes(), destination.bytes(), 1);
    const std::uint64_t before = registrations();
    send_between(source.bytes(), destination.bytes(), 2);
    EXPECT_EQ(registrations(), before + 1);
    EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
    expect_no_fallback();
  }
}

TEST_P(SimulatedGpuDirect, AFreedAllocationIsLetGoAndItsAddressIsNotTrusted) {
  connect_one_path();
  const Region target = b->memory(Memory::heap, size);
  std::optional<GpuBytes> memory{std::in_place, size, 1};
  const std::byte* const address = memory->bytes().data();
  must(a->peer.put(memory->bytes(), a->import(target)));
  const std::uint64_t undone = simulated_verbs::calls("ibv_dereg_mr");

  memory.emplace(size, 2);
  ASSERT_EQ(memory->bytes().data(), address);
  must(a->peer.put(memory->bytes(), a->import(target)));
  EXPECT_TRUE(holds(target.bytes(), 2));
  memory.reset();
  EXPECT_TRUE(eventually([&] { return simulated_verbs::calls("ibv_dereg_mr") >= undone + 2; }));
}

TEST_P(SimulatedGpuDirect, AFullBarIsNamedAndIdleAllocationsMakeRoomFirst) {
  change_cards([](auto& card) { card.bar_bytes = 3 * size; });
  connect_one_path();
  const Region target = b->memory(Memory::heap, 4 * size);
  const GpuBytes first{2 * size, 1}, second{2 * size, 2}, large{4 * size, 3};
  for (const GpuBytes* memory : {&first, &second}) {
    must(a->peer.put(memory->bytes(), a->import(target).slice(0, 2 * size)));
    ASSERT_TRUE(eventually([] { return !is_registering(); }));
  }
  // A part of an allocation that is too large as a whole.
  must(a->peer.put(large.bytes().first(size), a->import(target).slice(0, size)));
  expect_no_fallback();

  must(a->peer.put(large.bytes(), a->import(target)));
  EXPECT_TRUE(holds(target.bytes(), 3));
  EXPECT_TRUE(fell_back(a->peer, "the BAR1 of GPU 0 has no room for 4 MiB"));
  const Region offered = a->context.register_memory(large.bytes());
  must(b->peer.read(target, b->import(offered)));
  EXPECT_TRUE(fell_back(b->peer, "nvidia-smi -q -d MEMORY"));
}

// The simulated card takes such a registration only of a dma-buf that is mapped for PCIe, and a read by its own
// function flushes nothing that went by Data Direct.
TEST_P(SimulatedGpuDirect, ACardWithDataDirectReachesGpuMemoryThatWay) {
  change_cards([](simulated_verbs::Card& card) { card.has_data_direct = true; });
  connect_one_path();
  const GpuBytes source{size, 1}, memory{size};
  const std::span part = source.bytes().subspan(100, size / 2);
  fill(part, 2);
  const Region local = a->context.register_memory(part);
  const Region target = b->context.register_memory(memory.bytes().first(part.size()));
  must(a->peer.put(local, a->import(target)));
  EXPECT_TRUE(holds(memory.bytes().first(part.size()), 2));
  EXPECT_GE(simulated_verbs::usage().data_direct_registrations, 2U);
  expect_no_fallback();
}

TEST_P(SimulatedGpuDirect, DataDirectGivesNoPeerTheBytesInFrontOfItsKey) {
  change_cards([](simulated_verbs::Card& card) { card.has_data_direct = true; });
  connect_one_path();
  const GpuBytes memory{size};
  const std::span part = memory.bytes().subspan(100, size / 2);
  const Region local = a->filled(Memory::heap, part.size(), 1);
  const Region target = b->context.register_memory(part);
  must(a->peer.put(local, a->import(target), {}, Completion::visible_at_target));
  EXPECT_TRUE(holds(part, 1));
  EXPECT_TRUE(fell_back(a->peer, "does not begin at a page"));

  // With a window, the card itself keeps the bounds.
  change_cards([](simulated_verbs::Card& card) { card.binds_windows_on_gpus = true; });
  connect_one_path();
  const Region again = b->context.register_memory(part);
  must(a->peer.put(pattern(part.size(), 2), a->import(again)));
  EXPECT_TRUE(holds(part, 2));
  expect_no_fallback();
}

WEFT_ON_VERBS(SimulatedGpuDirect);

/// Two hosts with a card behind the switch of each of four GPUs. `a` has cards 0 to 3, and `b` has 4 to 7.
class SimulatedGpuRails : public SimulatedGpuDirect {
 protected:
  static constexpr unsigned gpus = 4;
  using Cards = std::set<unsigned>;

  void SetUp() override {
    SimulatedGpuDirect::SetUp();
    if (!IsSkipped() && gpu_count() != gpus) GTEST_SKIP() << "it needs weft_simulated_fabric --cards 8 --gpus 4";
  }
  void connect_hosts(bool is_rail_only) {
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      for (unsigned from = 0; from < 2 * gpus; ++from) {
        for (unsigned to = 0; to < 2 * gpus; ++to)
          fabric.routes.at(from).at(to).is_open = !is_rail_only || from % gpus == to % gpus;
      }
    });
    // No case can pass by a time-out.
    const auto on = [](const char* cards) { return Settings{{"net_devices", cards}, {"path_timeout", "1h"}}; };
    connect_rails(on("sim0,sim1,sim2,sim3"), on("sim4,sim5,sim6,sim7"), 1);
  }
  /// Puts from a GPU to one of the peer's and reads that back. Gives the cards that have sent more than proofs do.
  static Cards cards_between(const Side& from, unsigned here, const Side& to, unsigned there) {
    static std::uint64_t seed = 0;
    constexpr std::size_t bytes = 256 * KiB;
    const GpuBytes source{bytes, ++seed, static_cast<int>(here)}, memory{bytes, 0, static_cast<int>(there)};
    const Region target = to.context.register_memory(memory.bytes());
    const auto before = simulated_verbs::usage().bytes_sent;
    must(from.peer.put(source.bytes(), from.import(target), Signal::note(seed)));
    must(to.worker.next_note());
    EXPECT_TRUE(holds(memory.bytes(), seed));
    clear(source.bytes());
    must(from.peer.read(source.bytes(), from.import(target)));
    EXPECT_TRUE(holds(source.bytes(), seed));
    const auto after = simulated_verbs::usage().bytes_sent;
    Cards cards;
    for (unsigned card = 0; card < 2 * gpus; ++card) {
      if (after.at(card) - before.at(card) >= 64 * KiB) cards.insert(card);
    }
    return cards;
  }
};

TEST_P(SimulatedGpuRails, OnARailOnlyFabricEachPairOfGpusTakesTheRailOfTheConnectingSides) {
  connect_hosts(true);
  for (unsigned of_a = 0; of_a < gpus; ++of_a) {
    for (unsigned of_b = 0; of_b < gpus; ++of_b) {
      SCOPED_TRACE(::testing::Message() << "GPU " << of_a << " and GPU " << of_b);
      const Cards rail{of_a, gpus + of_a};
      EXPECT_EQ(cards_between(*a, of_a, *b, of_b), rail);
      EXPECT_EQ(cards_between(*b, of_b, *a, of_a), rail);
    }
  }
  expect_no_fallback();
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
}

TEST_P(SimulatedGpuRails, WhereAllCardsMeetEachGpuComesToTakeItsOwn) {
  connect_hosts(false);
  for (const auto& [of_a, of_b] : {std::pair{0U, 0U}, {0U, 1U}, {3U, 0U}, {2U, 2U}}) {
    const Cards own{of_a, gpus + of_b};
    const auto gpu_pair = std::pair{of_a, of_b};
    EXPECT_TRUE(
        eventually([&] { return cards_between(*a, gpu_pair.first, *b, gpu_pair.second) == own || HasFailure(); }));
    EXPECT_TRUE(
        eventually([&] { return cards_between(*b, gpu_pair.second, *a, gpu_pair.first) == own || HasFailure(); }));
  }
  expect_no_fallback();
}

TEST_P(SimulatedGpuRails, AGpuWhoseCardGoesDownTakesAnotherRailUntilItReturns) {
  connect_hosts(true);
  const Cards own{2, gpus + 2};
  for (const unsigned victim : own) {
    ASSERT_TRUE(eventually([&] { return cards_between(*a, 2, *b, 2) == own || HasFailure(); })) << a->peer.explain();
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) { fabric.cards.at(victim).is_up = false; });
    EXPECT_EQ(cards_between(*a, 2, *b, 2), (Cards{3, gpus + 3})) << "the other on its NUMA node";
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) { fabric.cards.at(victim).is_up = true; });
  }
  EXPECT_TRUE(eventually([&] { return cards_between(*b, 2, *a, 2) == own || HasFailure(); }));
  expect_no_fallback();
}

WEFT_ON_VERBS(SimulatedGpuRails);

}  // namespace
}  // namespace weft::test

// What each call moves. The queue holds all of it, so no kernel here waits.
#include "channels/rig.hpp"

namespace weft::test {
namespace {

Settings one_roomy_queue() { return {{"channels", "1"}, {"channel_size", std::to_string(scaled(8, 1) * MiB)}}; }

/// Hands out places in the target, with bytes between them that must stay zero.
class Places {
 public:
  std::uint64_t take(std::uint64_t size, std::uint64_t misalignment) {
    const std::uint64_t start = (end_ + 31) / 16 * 16 + misalignment;
    end_ = start + size;
    return start;
  }
  [[nodiscard]] std::size_t size() const { return end_ + 64; }

 private:
  std::uint64_t end_ = 0;
};

/// Sizes around the limits of a vector, of a warp's share and of a record.
std::uint64_t size_number(std::size_t index) {
  constexpr std::array sizes{100, 0, 1, 8, 16, 47, 48, 576, 4096, 4097, 3, 16384, 16385, 64, 20'001};
  return sizes.at(index % sizes.size());
}

using Puts = Rig;

TEST_P(Puts, SingleMovesEverySizeAtEveryAlignment) {
  Places places;
  std::vector<Job> jobs;
  std::uint64_t signals = 0;
  const auto add = [&](std::uint64_t size, std::uint64_t from, std::uint64_t to) {
    const bool has_counter = jobs.size() % 97 == 0 || size > 16384;
    signals += has_counter ? 1 : 0;
    jobs.push_back(
        {{data, jobs.size() * 16 + from, places.take(size, to), size}, {has_counter ? tally : Counter::none}});
  };
  // Host threads copy with memcpy, so a few alignments are enough for them.
  for (std::uint64_t pair = 0; pair < 256; pair += scaled(1, 71)) {
    for (const int size : {0, 1, 7, 8, 15, 16, 17, 47, 48, 49, 64, 67, 1001}) add(size, pair % 16, pair / 16);
  }
  for (const int size : {4096, 16383, 16384, 16385, 49'152}) {
    add(size, 0, 0);
    add(size, 6, 13);
  }
  add(scaled(level() == Level::thread ? 1024 : 3072, 128) * KiB, 0, 0);
  add(scaled(level() == Level::thread ? 300 : 2048, 100) * KiB + 5, 3, 8);

  prepare(places.size(), one_roomy_queue());
  EXPECT_TRUE(plays(shape(), {put(list).for_each(upload(jobs))}, jobs.size()));
  for (const Job& job : jobs) expect(job.part);
  EXPECT_TRUE(has_arrived(signals));
}

TEST_P(Puts, MultiMovesEveryElementButTheCounters) {
  Places places;
  std::vector<Part> parts;
  parts.reserve(45);
  for (std::uint32_t i = 0; i < 45; ++i)
    parts.push_back({i, i * 4UL, places.take(size_number(i), i % 7), size_number(i)});
  prepare(places.size(), one_roomy_queue());
  const RemoteRegion remote = a->import(target);
  std::vector<Element> elements;
  for (const Part& part : parts) {
    elements.emplace_back(source.slice(part.local_offset, part.size), remote.slice(part.remote_offset, part.size));
    expect(part);
  }

  list = list_of(elements);
  EXPECT_TRUE(plays(shape(), {put_all(list)}));
  EXPECT_TRUE(has_arrived(0));

  std::uint64_t count = 0;
  for (const std::uint32_t place : {0, 20, 45}) {
    SCOPED_TRACE("the counter is element " + std::to_string(place));
    std::vector<Element> with_counter = elements;
    with_counter.emplace(with_counter.begin() + place, Slice{}, a->import(words));
    list = list_of(with_counter);
    overwrite(target.bytes(), Bytes(target.size()));
    catch_up(b->worker);
    EXPECT_TRUE(plays(shape(), {put_all(list, {place, 5})}));
    EXPECT_TRUE(has_arrived(count += 5));
  }
}

TEST_P(Puts, PartialMovesTheChosenPartsWithGroupsOfAnySize) {
  constexpr std::uint64_t second_starts = 24;
  std::vector<std::uint32_t> group_sizes{shape().threads};
  if (level() == Level::warp) group_sizes = {1, 5, 31, 32};
  // Whole warps deal small parts out between them.
  if (level() >= Level::block) group_sizes = {1, 5, level() == Level::block ? 64 : scaled(70, 2), scaled(1024, 3)};
  constexpr std::uint32_t count = 40;
  Places places;
  std::vector<Part> parts;
  parts.reserve(count * group_sizes.size());
  for (std::uint32_t i = 0; i < count * group_sizes.size(); ++i)
    parts.push_back({i % 3 == 0 ? 0U : 2U, i * 8UL, places.take(size_number(i), i % 2 * 8), size_number(i)});

  prepare(places.size(), one_roomy_queue());
  const RemoteRegion remote = a->import(target);
  const std::size_t rest_size = source.size() - second_starts;
  list = list_of({{source, remote},
                  {{}, a->import(words)},
                  {source.slice(1, rest_size - 100), remote.slice(second_starts, rest_size)}});
  for (Part& part : parts) {
    expect({data, part.local_offset + part.element / 2, part.remote_offset + second_starts, part.size});
    if (part.element == 0) part.remote_offset += second_starts;
  }
  const Part* chosen = upload(parts);
  for (const std::uint32_t threads : group_sizes) {
    EXPECT_TRUE(plays({level(), shape().blocks, threads},
                      {put_parts(list, chosen, count / 2), put_parts(list, chosen + count / 2, count / 2, {tally}),
                       put_parts(list, nullptr, 0), put_parts(list, chosen, 0, {tally})}));
    chosen += count;
  }
  EXPECT_TRUE(has_arrived(2 * group_sizes.size()));
}

TEST_P(Puts, ACounterMovesOnceForTheWholeGroup) {
  prepare(64);
  constexpr std::uint64_t huge = 0x1234'5678'9abc'def0;
  EXPECT_TRUE(plays(shape(),
                    {increment(list, {tally}), increment(list, {tally, 0}), increment(list, {tally, huge, 8}),
                     increment(list, {tally, 3, 56}), increment(list, {tally, ~std::uint64_t{0}, 56})},
                    3));
  EXPECT_TRUE(has_arrived(3));
  for (std::size_t i = 1; i < word_count; ++i) EXPECT_EQ(word_at(words, i), i == 1 ? 3 * huge : i == 7 ? 6 : 0) << i;
}

WEFT_IN_SCENES(Puts, scenes(every_route));

}  // namespace
}  // namespace weft::test

// Tag matching at depth: one message, sent and received over shm, while many other entries wait.
#include <benchmark/benchmark.h>

#include <vector>

#include "support/loopback.hpp"

namespace weft::bench {
namespace {

/// The oldest receive is matched and posted again, so every entry takes its turn and none stays in the cache unfairly.
void match_among_posted(benchmark::State& state) {
  const Loopback link{{{"transports", "shm"}}};
  const auto depth = static_cast<std::uint64_t>(state.range(0));
  std::uint64_t word = 0;
  const MutableBuffer buffer{&word, sizeof word};
  std::vector<Future<Message>> receives;
  receives.reserve(depth);
  for (std::uint64_t tag = 0; tag < depth; ++tag) receives.push_back(link.worker.receive(Tag{tag}, buffer));
  std::uint64_t tag = 0;
  for ([[maybe_unused]] auto round : state) {
    link.out.send(Tag{tag}, buffer).get();
    receives[tag].get();
    receives[tag] = link.worker.receive(Tag{tag}, buffer);
    tag = (tag + 1) % depth;
  }
  for (Future<Message>& receive : receives) receive.cancel();
}
BENCHMARK(match_among_posted)->Arg(10)->Arg(1000)->Arg(100'000);

void match_among_unexpected(benchmark::State& state) {
  const Loopback link{{{"transports", "shm"}}};
  const auto depth = static_cast<std::uint64_t>(state.range(0));
  std::uint64_t word = 0;
  const MutableBuffer buffer{&word, sizeof word};
  for (std::uint64_t tag = 0; tag < depth; ++tag) link.out.send(Tag{tag}, buffer).get();
  link.out.flush().get();
  std::uint64_t tag = 0;
  for ([[maybe_unused]] auto round : state) {
    link.worker.receive(Tag{tag}, buffer).get();
    link.out.send(Tag{tag}, buffer).get();
    link.worker.progress();
    tag = (tag + 1) % depth;
  }
}
BENCHMARK(match_among_unexpected)->Arg(10)->Arg(1000)->Arg(100'000);

}  // namespace
}  // namespace weft::bench

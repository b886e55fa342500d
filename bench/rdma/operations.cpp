// What each kind of operation costs in steady state, in counts that do not depend on the card's speed.
#include "figures.hpp"

#include <unistd.h>

#include <array>
#include <functional>
#include <iostream>
#include <vector>

namespace weft::bench {
namespace {

constexpr std::size_t mebibyte = 1 << 20;
constexpr std::size_t list_length = 1024;
constexpr std::size_t page = 4096;

/// Shows in a trace of system calls, and does nothing else.
void mark(const char* text) { [[maybe_unused]] const int ignored = ::access(text, F_OK); }

struct Party {
  /// Room for a list of pages with gaps between them.
  static constexpr std::size_t memory_size = 2 * list_length * page;

  Party() { write_payload(source.bytes()); }

  Context context{Settings{{"transports", "verbs"}}};
  Worker worker{context, WorkerOptions{.mode = Mode::inline_progress, .spin = std::chrono::nanoseconds::max()}};
  Region source = context.allocate(memory_size);
  Region destination = context.allocate(memory_size);
};

class OperationCounter {
 public:
  explicit OperationCounter(int rounds) : rounds_(rounds) {
    // Further rails come up a moment after the first.
    for (const auto end = Clock::now() + std::chrono::seconds{2}; Clock::now() < end;) turn();
  }

  void message(const char* name, int operations, std::size_t size) {
    measure(name, operations, [&] {
      Future<Message> received = b_.worker.receive(Tag{1}, b_.destination.slice(0, size));
      finish(peer_.send(Tag{1}, a_.source.slice(0, size)));
      finish(std::move(received));
      verify_and_clear(b_.destination.bytes().first(size), a_.source.bytes());
    });
  }

  /// A list of `count` elements, of which no two are neighbours on either side.
  void transfer(const char* name, int operations, bool is_put, std::size_t count, std::size_t size) {
    const Region& from = (is_put ? a_ : b_).source;
    const Region& to = (is_put ? b_ : a_).destination;
    const RemoteRegion remote = a_.context.import_key((is_put ? to : from).key());
    std::vector<Element> list;
    list.reserve(count);
    for (std::size_t at = 0; list.size() < count; at += 2 * size) {
      list.emplace_back((is_put ? from : to).slice(at, size), remote.slice(at, size));
    }
    measure(name, operations, [&] {
      finish(is_put ? peer_.put(list, {}, Completion::visible_at_target) : peer_.read(list));
      for (const Element& element : list) {
        const std::size_t at = element.local.offset();
        verify_and_clear(to.bytes().subspan(at, size), from.bytes().subspan(at));
      }
    });
  }

 private:
  using Clock = std::chrono::steady_clock;

  void turn() const {
    a_.worker.progress();
    b_.worker.progress();
  }
  template <class T>
  void finish(Future<T> future) const {
    while (!future.ready()) turn();
    future.get();
  }

  [[nodiscard]] std::array<std::uint64_t, 3> card_counts() const {
    const RdmaMetrics a = a_.worker.metrics().rdma;
    const RdmaMetrics b = b_.worker.metrics().rdma;
    return {a.work_requests + b.work_requests, a.doorbells + b.doorbells, a.completions + b.completions};
  }

  void measure(const char* name, int operations, const std::function<void()>& operation) const {
    const auto round = [&] {
      for (int i = 0; i < operations; ++i) operation();
    };
    // Fetches the keys, registers the regions and grows the pools. Memory windows come back in batches of 16.
    for (int done = 0; done < 40; done += operations) round();
    for (int i = 0; i < rounds_; ++i) {
      const auto before = card_counts();
      const std::uint64_t allocations_before = heap_allocations();
      mark("round begins");
      round();
      mark("round ends");
      const std::uint64_t allocations = heap_allocations() - allocations_before;
      const auto after = card_counts();
      std::cout << name << '\t' << operations;
      for (std::size_t count = 0; count < after.size(); ++count) std::cout << '\t' << after[count] - before[count];
      std::cout << '\t' << allocations << '\n';
    }
  }

  int rounds_;
  Party a_;
  Party b_;
  Listener listener_ = b_.worker.listen();
  Endpoint peer_ = a_.worker.connect(listener_.address()).get();
};

}  // namespace

void count_operations(int rounds) {
  constexpr bool put = true;
  constexpr bool read = false;
  OperationCounter counter{rounds};
  counter.message("8-byte message", 128, 8);
  counter.transfer("8-byte put", 128, put, 1, 8);
  counter.transfer("1 MiB put", 2, put, 1, mebibyte);
  counter.transfer("1 MiB read", 2, read, 1, mebibyte);
  counter.message("1 MiB rendezvous from a region", 2, mebibyte);
  counter.transfer("put of 1,024 pages of 4 KiB", 2, put, list_length, page);
  counter.transfer("read of 1,024 pages of 4 KiB", 2, read, list_length, page);
  counter.transfer("put of 1,024 elements of 16 B", 16, put, list_length, 16);
  counter.transfer("read of 1,024 elements of 16 B", 16, read, list_length, 16);
}

}  // namespace weft::bench

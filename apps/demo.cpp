// A client puts a paged KV cache, sends a large message and reads a large block; a server in another process takes
// part. Each job runs twice with fresh content, and the second is reported: the first pays for page faults and mapping.
#include "demo.hpp"

#include <weft/weft.hpp>

#include <chrono>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "common/conversation.hpp"
#include "common/pattern.hpp"
#include "common/two_processes.hpp"
#include "common/way.hpp"

namespace weft::apps {
namespace {

constexpr std::size_t page_size = std::size_t{32} << 10;
constexpr std::uint64_t rounds = 2;
enum Job : std::uint8_t { kv_cache, message, block };

std::uint64_t seed(std::uint64_t round, Job job, std::size_t page = 0) { return round << 40 | page << 8 | job; }

void verify(std::span<const std::byte> bytes, std::uint64_t expected_seed, const std::string& what) {
  if (const auto wrong = first_wrong_byte(bytes, expected_seed)) {
    throw std::runtime_error{"byte " + std::to_string(*wrong) + " of " + what + " is not what was sent"};
  }
}

/// What each process has: a pool, of which the KV cache takes a quarter, in scattered pages.
struct Process {
  Process(const std::string& lane, std::size_t pool_size, std::uint64_t scatter_seed)
      : context{Settings{{"transports", lane}}},
        worker{context, Mode::inline_progress},
        pool{context.allocate(pool_size)},
        cache_pages{shuffled(pool_size / page_size, scatter_seed)} {
    cache_pages.resize(cache_pages.size() / 4);
  }
  [[nodiscard]] std::span<std::byte> cache_page(std::size_t page) const {
    return pool.bytes().subspan(cache_pages[page] * page_size, page_size);
  }

  Context context;
  Worker worker;
  Region pool;
  std::vector<std::uint32_t> cache_pages;
};

void serve(const Process& self, const Announce& announce) {
  const Listener listener = self.worker.listen();
  announce(listener.port());
  const Endpoint peer = listener.accept().get();
  tell(peer, self.pool.key().text());
  peer.send(data_tag, self.cache_pages).get();

  for (std::uint64_t round = 0; round < rounds; ++round) {
    const Note request = self.worker.next_note().get();  // The signal: every page is here.
    for (std::size_t page = 0; page < self.cache_pages.size(); ++page) {
      verify(self.cache_page(page), seed(request.id(), kv_cache, page), "page " + std::to_string(page));
    }

    Future<Message> receiving = peer.receive(data_tag, self.pool);
    tell(peer);  // The receive is posted.
    receiving.get();
    hear(self.worker, peer);  // The client's clock has stopped.
    verify(self.pool.bytes(), seed(round, message), "the message");

    write_pattern(self.pool.bytes(), seed(round, block));
    tell(peer);               // The block is there to read.
    hear(self.worker, peer);  // It has been read.
  }
  peer.closed().get();
}

struct Outcome {
  Way way;
  std::chrono::duration<double> time;
};

template <class Transfer>
Outcome measure(const Endpoint& peer, Transfer transfer) {
  const Metrics before = peer.metrics();
  const auto start = std::chrono::steady_clock::now();
  transfer();
  const auto time = std::chrono::steady_clock::now() - start;
  return {way_taken(before, peer.metrics()), time};
}

void print_row(std::string_view lane, std::string_view job, const Way& way, std::string_view speed) {
  std::cout << std::left << std::setw(6) << lane << std::setw(36) << job << std::setw(22) << way.protocol
            << std::setw(21) << way.route << std::right << std::setw(11) << speed << '\n'
            << std::flush;
}

void print_outcome(std::string_view lane, const std::string& job, std::size_t bytes, const Outcome& outcome) {
  std::ostringstream speed;
  speed << std::fixed << std::setprecision(2) << static_cast<double>(bytes) / outcome.time.count() / 1e9 << " GB/s";
  print_row(lane, job, outcome.way, speed.str());
}

void drive(const Process& self, std::string_view lane, std::uint16_t port) {
  const Endpoint peer = self.worker.connect("127.0.0.1:" + std::to_string(port)).get();
  const RemoteRegion their_pool = self.context.import_key(hear(self.worker, peer));
  std::vector<std::uint32_t> their_pages(self.cache_pages.size());
  peer.receive(data_tag, their_pages).get();
  const PageTable ours{self.pool, page_size};
  const RemotePageTable theirs{their_pool, page_size};

  Outcome put{};
  Outcome sent{};
  Outcome read{};
  for (std::uint64_t round = 0; round < rounds; ++round) {
    for (std::size_t page = 0; page < self.cache_pages.size(); ++page) {
      write_pattern(self.cache_page(page), seed(round, kv_cache, page));
    }
    put = measure(peer, [&] {
      peer.put(ours[self.cache_pages], theirs[their_pages], Signal::note(round), Completion::visible_at_target).get();
    });

    write_pattern(self.pool.bytes(), seed(round, message));
    hear(self.worker, peer);
    sent = measure(peer, [&] { peer.send(data_tag, self.pool).get(); });
    tell(peer);

    hear(self.worker, peer);
    read = measure(peer, [&] { peer.read(self.pool, their_pool).get(); });
    tell(peer);
    verify(self.pool.bytes(), seed(round, block), "the block");
  }
  peer.close().get();

  const std::string pool_size = std::to_string(self.pool.size() >> 20) + " MiB";
  const std::size_t pages = self.cache_pages.size();
  print_outcome(lane, "KV cache, " + std::to_string(pages) + " x 32 KiB + signal", pages * page_size, put);
  print_outcome(lane, "message, " + pool_size, self.pool.size(), sent);
  print_outcome(lane, "remote block, " + pool_size, self.pool.size(), read);
}

std::vector<std::string> usable_lanes() {
  std::vector<std::string> lanes;
  for (const TransportInfo& transport : Context{Settings{{"transports", "shm,tcp,verbs"}}}.transports()) {
    if (transport.usable) lanes.push_back(transport.name);
  }
  return lanes;
}

}  // namespace

void run_demo(bool small) {
  const std::size_t pool_size = std::size_t{small ? 16U : 256U} << 20;
  std::cout << "Weft " << version() << " between two processes on this machine\n\n";
  print_row("lane", "job", {"protocol", "route"}, "speed");
  for (const std::string& lane : usable_lanes()) {
    run_two_processes([&](const Announce& announce) { serve(Process{lane, pool_size, 1}, announce); },
                      [&](std::uint16_t port) { drive(Process{lane, pool_size, 2}, lane, port); });
  }
  std::cout << "\nEvery byte was verified.\n";
}

}  // namespace weft::apps

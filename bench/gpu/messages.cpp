// GPU buffers beside host buffers, between two processes with inline workers: a small message, and streams over tcp.
#include <deque>

#include "cases.hpp"
#include "session.hpp"
#include "support/child.hpp"

namespace weft::bench {
namespace {

constexpr Tag data_tag{1};

/// Times `mine`, until `theirs` has finished in the second process.
template <class Theirs>
double time_together(const Side& side, const std::function<void()>& mine, Theirs theirs) {
  child::start([theirs] {
    child_side().meet();
    theirs(child_side());
    child_side().meet();
  });
  side.meet();
  const double seconds = seconds_of([&] {
    mine();
    side.meet();
  });
  child::finish();
  return seconds;
}

/// Starts `count` operations, with several in flight.
template <class Start>
void stream(std::size_t count, std::size_t window, const Start& start) {
  std::deque<decltype(start(0))> in_flight;
  for (std::size_t next = 0; next < count || !in_flight.empty(); in_flight.pop_front()) {
    while (next < count && in_flight.size() < window) in_flight.push_back(start(next++));
    await(std::move(in_flight.front()));
  }
}

Slice piece(const Side& side, Kind kind, const Layout& layout, std::size_t index) {
  return side.local(kind).slice(index * layout.size, layout.size);
}

/// Each message comes back, into the pieces behind those that are sent.
double ping_pong(const Side& side, Kind kind, const Layout& layout) {
  const auto ask = [&] {
    for (std::size_t i = 0; i < layout.count; ++i) {
      Future<Message> answer = side.peer().receive(data_tag, piece(side, kind, layout, layout.count + i));
      await(side.peer().send(data_tag, piece(side, kind, layout, i)));
      await(std::move(answer));
    }
  };
  const auto echo = [kind, layout](const Side& own) {
    for (std::size_t i = 0; i < layout.count; ++i) {
      await(own.peer().receive(data_tag, piece(own, kind, layout, i)));
      await(own.peer().send(data_tag, piece(own, kind, layout, i)));
    }
  };
  return verified(here(side, kind), here(side, kind, layout.extent()), layout,
                  [&] { return time_together(side, ask, echo); });
}

double send_messages(const Side& side, Kind kind, const Layout& layout) {
  constexpr std::size_t window = 16;
  const auto send = [&] {
    stream(layout.count, window,
           [&](std::size_t i) { return side.peer().send(data_tag, piece(side, kind, layout, i)); });
  };
  const auto receive = [kind, layout](const Side& own) {
    stream(layout.count, window,
           [&](std::size_t i) { return own.peer().receive(data_tag, piece(own, kind, layout, i)); });
  };
  return verified(here(side, kind), there(kind), layout, [&] { return time_together(side, send, receive); });
}

double put_pages(const Side& side, Kind kind, const Layout& layout) {
  constexpr std::size_t pages_each = 512, window = 4;
  const Shuffle shuffle{layout.count};
  const PageTable mine{side.local(kind), layout.size};
  const RemotePageTable theirs{side.remote(kind), layout.size};
  const auto put = [&] {
    stream(layout.count / pages_each, window, [&](std::size_t i) {
      return side.peer().put(mine[std::span{shuffle.from}.subspan(i * pages_each, pages_each)],
                             theirs[std::span{shuffle.to}.subspan(i * pages_each, pages_each)]);
    });
    await(side.peer().flush());
  };
  // The peer's worker serves the puts while it waits to meet again.
  return verified(here(side, kind), there(kind), layout, [&] { return time_together(side, put, [](const Side&) {}); });
}

using Transfer = double (*)(const Side&, Kind, const Layout&);

void add_pair(const std::string& name, const std::string& title, Setup setup, Work work, const Layout& layout,
              Transfer transfer) {
  setup.peer_mode = Mode::inline_progress;
  add({.name = name, .title = title, .baseline = "host buffers", .run = [=](benchmark::State& state) {
         const Side side = open_session(setup);
         return compare(
             state, work, [&] { return transfer(side, Kind::gpu, layout); },
             [&] { return transfer(side, Kind::host, layout); });
       }});
}

}  // namespace

void add_message_cases() {
  const Layout words{.count = 1024, .size = 8};
  add_pair("message/8", "8-byte tagged message, GPU to GPU, one way", {.host_size = 2 * words.extent()},
           {Work::Unit::trips, 2 * words.count}, words, ping_pong);

  constexpr std::size_t total = 256 * mib;
  const Setup tcp{.transports = "tcp", .host_size = total};
  const Work work{Work::Unit::bytes, total};
  for (const std::size_t size : {mib, 64 * mib}) {
    add_pair("tcp/messages/" + std::to_string(size), "tcp, GPU to GPU, messages of " + size_text(size), tcp, work,
             {.count = total / size, .size = size}, send_messages);
  }
  add_pair("tcp/pages/32768", "tcp, GPU to GPU, shuffled pages of 32 KiB", tcp, work,
           {.count = total / (32 * kib), .size = 32 * kib, .is_shuffled = true}, put_pages);
}

}  // namespace weft::bench

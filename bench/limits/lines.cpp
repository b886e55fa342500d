// The limits of small messages: single cache lines between two cores. The spins have no pause, which would add to them.
#include "limits/limits.hpp"

#include <array>
#include <atomic>
#include <memory>

namespace weft::bench {
namespace {

/// Processors fetch lines in pairs, so a line that is to be alone takes the room of two.
struct alignas(2 * cache_line) LoneWord {
  std::atomic<std::uint64_t> value{0};
};

/// One core writes the odd numbers, and the other answers each with the next. Relaxed: the number is all there is.
void bounce(benchmark::State& state, bool is_shared) {
  constexpr std::uint64_t trips = 100, stop = ~std::uint64_t{0};
  std::array<LoneWord, 2> lines;
  std::atomic<std::uint64_t>& out = lines[0].value;
  std::atomic<std::uint64_t>& back = lines[is_shared ? 0 : 1].value;
  std::uint64_t answer = 0, sent = 0;
  const auto ping = [&] {
    std::uint64_t number = answer;
    for (std::uint64_t trip = 0; trip < trips; ++trip) {
      const std::uint64_t question = number + 1;
      out.store(question, std::memory_order_relaxed);
      while ((number = back.load(std::memory_order_relaxed)) <= question) {
      }
    }
    answer = number;
    sent += trips;
  };
  on_two_cores(
      [&] {
        time_round_trips(state, trips, ping);
        out.store(stop, std::memory_order_relaxed);
      },
      [&out, &back] {
        for (std::uint64_t last = 0, seen = 0; (seen = out.load(std::memory_order_relaxed)) != stop;) {
          if (seen > last) back.store(last = seen + 1, std::memory_order_relaxed);
        }
      });
  verify(answer == 2 * sent, "the last answer");
}

/// A ring of one producer and one consumer. A slot says itself that it is full, so a message touches one line.
class SlotRing {
 public:
  void produce(std::uint64_t count) {
    for (std::uint64_t at = 0, room_until = 0; at < count; ++at) {
      // Acquire: the slots were read before the release store in consume.
      while (at == room_until) room_until = consumed_.value.load(std::memory_order_acquire) + slots_.size();
      Slot& slot = slots_[at % slots_.size()];
      slot.payload = at;
      slot.turn.store(at + 1, std::memory_order_release);  // Publishes the payload to the acquire load in consume.
    }
  }

  /// Gives the number of wrong payloads.
  std::uint64_t consume(std::uint64_t count) {
    std::uint64_t wrong = 0;
    for (std::uint64_t at = 0; at < count; ++at) {
      const Slot& slot = slots_[at % slots_.size()];
      while (slot.turn.load(std::memory_order_acquire) != at + 1) {
      }
      wrong += slot.payload != at ? 1 : 0;
      if ((at + 1) % (slots_.size() / 4) == 0) consumed_.value.store(at + 1, std::memory_order_release);
    }
    return wrong;
  }

 private:
  struct alignas(cache_line) Slot {
    std::atomic<std::uint64_t> turn{0};
    std::uint64_t payload = 0;
  };
  std::array<Slot, 4096> slots_;
  LoneWord consumed_;
};

void slot_ring(benchmark::State& state) {
  const auto ring = std::make_unique<SlotRing>();
  std::uint64_t wrong = 0;
  time_stream(state, sizeof(std::uint64_t), [&](std::uint64_t count) {
    on_two_cores([&] { ring->produce(count); }, [&] { wrong = ring->consume(count); });
  });
  verify(wrong == 0, "a payload");
}

/// All that a put to mapped memory has to do.
void stores(benchmark::State& state) {
  volatile std::uint64_t word = 0;
  time_stream(state, sizeof word, [&](std::uint64_t count) {
    volatile std::uint64_t* const target = &word;
    for (std::uint64_t value = 1; value <= count; ++value) *target = value;
  });
  verify(word == static_cast<std::uint64_t>(state.iterations()), "the last store");
}

}  // namespace

void add_line_cases() {
  add_case("bounce/one_line", [](benchmark::State& state) { bounce(state, true); });
  add_case("bounce/two_lines", [](benchmark::State& state) { bounce(state, false); });
  add_case("slot_ring", slot_ring);
  add_case("stores", stores);
}

}  // namespace weft::bench

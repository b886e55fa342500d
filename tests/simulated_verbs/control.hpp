// How a test sets up, disturbs and observes the simulated RDMA cards. It needs no library.
//
// `weft_simulated_fabric COMMAND` runs a command whose libibverbs is a stand-in. That program plays all the cards and
// the switches between them, so a card goes on working while its process is stopped. Every process sees every card,
// and WEFT_NET_DEVICES gives each side its own.
#pragma once

#include <dlfcn.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <string>

namespace weft::simulated_verbs {

inline constexpr unsigned max_cards = 16;

/// A card with one port, and with implicit on-demand paging. Card 0 is named sim0. A change to the port raises its
/// event.
struct Card {
  bool is_second_port = false;  ///< It is no device of its own, but port 2 of the card before it.
  bool is_up = true;
  bool has_failed = false;  ///< Fatal to all that is open on it. It cannot be opened meanwhile.
  bool is_ethernet = true;
  std::uint16_t lid = 0;             ///< On InfiniBand. At first it is the card's number plus 1.
  std::array<std::uint8_t, 4> ip{};  ///< On Ethernet. At first it is 198.51.100.1 for card 0, and so on.
  std::array<std::uint16_t, 8> pkeys{0xffff};
  unsigned mtu = 4096;
  unsigned gbps = 400;                 ///< What the port claims.
  std::uint64_t bytes_per_second = 0;  ///< What it moves, in and out together. 0 is no limit.
  int traffic_class = -1;              ///< What the administrator has set in sysfs, if anything.

  bool loses_receives = false;  ///< A send is acknowledged, and then its receive fails, which breaks the queue pair.

  std::chrono::microseconds registration_time{0};
  std::uint64_t holds_registrations_from = UINT64_MAX;  ///< Those of so many bytes wait until this is raised.
  bool touches_pages = true;                            ///< If not, it registers more than the machine has.
  std::uint64_t bar_bytes = UINT64_MAX;                 ///< How much GPU memory it can have registered at once.
  bool binds_windows_on_gpus = false;
  bool takes_only_relaxed_ordering = false;
  bool has_atomics = true;
  bool has_wr_calls = true;
  std::uint32_t ece_options = 0;  ///< 0 for a card without ECE.
  bool has_data_direct = false;
};

/// The way from one card to another. Requests go one way and their answers the other, so closing one direction lets
/// data land whose acknowledgement is lost.
struct Route {
  bool is_open = true;
  bool is_held = false;  ///< Requests wait, and do not time out.
  unsigned mtu = 4096;   ///< Larger packets vanish.
};

/// What the specification allows a card, and Soft-RoCE never does. `--hostile SEED` sets the first three.
struct Liberties {
  /// Requests start late, so a source is read long after the post, and queue pairs overtake each other.
  bool delays_requests = false;
  /// An acknowledged write reaches host memory between half of `linger` and all of it later, and in any order where
  /// the registration is relaxed. On its own queue pair a receive's completion, an atomic or a read of host memory
  /// pushes it out.
  bool delays_writes = false;
  /// A write to GPU memory stays unseen until the same card reads that GPU's memory, or until its owner calls
  /// cuFlushGPUDirectRDMAWrites or gives the GPU new work.
  bool hides_gpu_writes = false;
  /// A read pushes out no write to a relaxed registration, except where they overlap, or where a strict write
  /// has come in between.
  bool reads_pass_relaxed_writes = false;
  std::chrono::microseconds linger{3000};
  std::uint64_t seed = 0;
};

struct Fabric {
  unsigned card_count = 2;
  std::array<Card, max_cards> cards{};
  std::array<std::array<Route, max_cards>, max_cards> routes{};  ///< From, and then to.
  Liberties liberties;

  [[nodiscard]] unsigned ports_of(unsigned card) const {
    return card + 1 < card_count && cards[card + 1].is_second_port ? 2 : 1;
  }
};

struct Usage {
  // What the calling process holds now.
  std::uint64_t queue_pairs = 0;
  std::uint64_t queue_bytes = 0;  ///< Of send, receive and completion queues, sized as mlx5 sizes them.
  std::uint64_t registrations = 0;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t windows = 0;
  std::uint64_t data_direct_registrations = 0;
  std::uint64_t queue_pairs_with_ece = 0;
  // What has happened in all processes since `reset`.
  std::uint64_t receivers_not_ready = 0;
  std::uint64_t time_outs = 0;
  std::array<std::uint64_t, 16> requests{};           ///< Those posted to send queues, by `ibv_wr_opcode`.
  std::array<std::uint64_t, max_cards> bytes_sent{};  ///< The payload that has left each card.
};

/// What the stand-in exports, beside the verbs.
struct Controls {
  Fabric (*get)();
  void (*set)(const Fabric&);
  void (*reset)();
  Usage (*usage)();
  std::uint64_t (*calls)(const char* name);
  void (*flush_gpu_writes)();
};

/// Null on the real libibverbs.
inline const Controls* controls() {
  static const auto* const found = []() -> const Controls* {
    void* library = ::dlopen("libibverbs.so.1", RTLD_NOW);
    return library == nullptr ? nullptr : static_cast<const Controls*>(::dlsym(library, "simulated_verbs_controls"));
  }();
  return found;
}
inline bool is_present() { return controls() != nullptr; }

inline std::string card_name(unsigned card) { return "sim" + std::to_string(card); }

/// Has `edit` change a `Fabric&`. All of it holds, and its events are raised, when this returns.
inline void change(const auto& edit) {
  Fabric fabric = controls()->get();
  edit(fabric);
  controls()->set(fabric);
}
/// Returns to what the command line has set up.
inline void reset() { controls()->reset(); }
inline Usage usage() { return controls()->usage(); }
/// How often this process has made a call, such as "ibv_post_send". "ibv_reg_mr" stands for all its variants.
inline std::uint64_t calls(const char* name) { return controls()->calls(name); }

}  // namespace weft::simulated_verbs

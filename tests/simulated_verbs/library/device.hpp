// The objects that the stand-in for libibverbs hands out. Each begins or ends with the structure that its user sees.
#pragma once

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "orders.hpp"

/// Counts a call by that name.
#define COUNT_CALL(name)                                  \
  static weft::simulated_verbs::CallCount of_calls{name}; \
  of_calls.count.fetch_add(1, std::memory_order_relaxed)

namespace weft::simulated_verbs {

struct CallCount {
  explicit CallCount(const char* call);
  const char* name;
  CallCount* next;
  std::atomic<std::uint64_t> count{0};
};

/// A socket to the fabric. Any thread may call.
class Line {
 public:
  Line();
  Line(const Line&) = delete;
  ~Line();

  Answer ask(Order order, int file = -1, std::span<const std::byte> rest = {}, std::span<std::byte> more = {});
  template <class Value>
  Value get(const Order& order) {
    Value value;
    ask(order, -1, {}, std::as_writable_bytes(std::span{&value, 1}));
    return value;
  }

 private:
  std::mutex mutex_;
  int socket_;
};

struct Pair;

struct Device : verbs_context {
  static Device& of(ibv_context* context) { return static_cast<Device&>(*verbs_get_ctx(context)); }
  Fabric fabric() { return line.get<Fabric>(order::GetFabric{}); }
  Card card(unsigned port = 1) { return fabric().cards.at(number + port - 1); }
  bool has_port(unsigned port) { return port == 1 || port == fabric().ports_of(number); }

  unsigned number = 0;
  Line line;
  std::mutex pairs_mutex;
  std::map<std::uint32_t, Pair*> pairs;
};

struct Channel : ibv_comp_channel {
  int write_end = -1;
};

struct Completions : ibv_cq {
  std::mutex polling;
  CompletionRing* ring = nullptr;
};

struct Pair : ibv_qp_ex {
  static Pair& of(ibv_qp* pair) { return static_cast<Pair&>(*reinterpret_cast<ibv_qp_ex*>(pair)); }

  ibv_qp_cap capacity{};
  bool signals_all = false;
  std::uint64_t wr_calls = 0;  ///< The `IBV_QP_EX_WITH_` bits that it was made with.
  std::atomic<unsigned> unacknowledged_events{0};
  std::uint32_t ece_options = 0;

  std::mutex posting;  ///< Held from `ibv_wr_start` to `ibv_wr_complete`.
  std::vector<Request> batch;
  int batch_error = 0;
  bool lacks_data = false;  ///< An ibv_wr_ call has begun a request, and none has given it its bytes.
  std::uint64_t posted = 0;
  std::atomic<std::uint64_t> polled{0};  ///< A request keeps its place until a completion from it on has been polled.
};

/// Sets `errno`.
inline std::nullptr_t refuse(int error) {
  errno = error;
  return nullptr;
}

// queues.cpp
void add_queue_calls(Device& device);
// posting.cpp
void add_posting_calls(Device& device);
void add_wr_calls(Pair& pair);
// keys.cpp
void add_key_calls(Device& device);

}  // namespace weft::simulated_verbs

// Small operations amid bulk data. Each process has one CPU, so a thread has to share its time between the two.
#include "threads/threads.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>

#include "support/child.hpp"
#include "support/cpus.hpp"
#include "threads/loops.hpp"

namespace weft::bench {
namespace {

enum class Bulk : std::uint8_t { send, put, read, put_pages, read_pages };
constexpr std::array bulk_names{"sends", "puts", "reads", "paged puts", "paged reads"};
constexpr Tag bulk_tag{3};
/// The bulk data fills the start of each region. What follows stays the same on both sides, for the other reads.
constexpr std::size_t bulk_size = std::size_t{64} << 20U, page_size = 4096, urgent_size = std::size_t{1} << 20U;

/// Moves the bulk data again and again, two transfers at a time, on the worker's thread.
class BulkStream {
 public:
  BulkStream(const Side& side, Bulk bulk, bool is_to_other)
      : side_(side), peer_(is_to_other ? side.other : side.peer), bulk_(bulk), order_(bulk_size / page_size) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::shuffle(order_, std::mt19937{1});
    done_ = side.worker.run([this] { return run(); });
  }

  /// Returns the bandwidth in GB/s.
  double stop() {
    is_stopping_ = true;
    return done_.get();
  }

 private:
  [[nodiscard]] Future<> transfer() const {
    const Slice local = side_.region.slice(0, bulk_size);
    const RemoteSlice remote = side_.remote.slice(0, bulk_size);
    if (bulk_ == Bulk::send) return peer_.send(bulk_tag, local);
    if (bulk_ == Bulk::put) return peer_.put(local, remote);
    if (bulk_ == Bulk::read) return peer_.read(local, remote);
    const PageTable here{local, page_size};
    const RemotePageTable there{remote, page_size};
    return bulk_ == Bulk::put_pages ? peer_.put(here[order_], there[order_]) : peer_.read(here[order_], there[order_]);
  }

  Future<double> run() {
    const auto began = std::chrono::steady_clock::now();
    double bytes = bulk_size;
    Future<> earlier = transfer();
    for (; !is_stopping_; bytes += bulk_size) {
      Future<> awaited = std::exchange(earlier, transfer());
      co_await awaited;
    }
    co_await earlier;
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - began;
    co_return bytes / time.count();
  }

  const Side& side_;
  Endpoint peer_;
  Bulk bulk_;
  std::vector<std::uint32_t> order_;
  std::atomic<bool> is_stopping_{false};
  Future<double> done_;
};

std::optional<BulkStream>& bulk_stream() {
  static std::optional<BulkStream> only;
  return only;
}

Future<> receive_bulk(const Side* side) {
  for (;;) co_await side->worker.receive(bulk_tag, side->region.slice(0, bulk_size));
}

/// In the child: keeps an inline worker going until the parent has measured.
void serve_until_told() { far_side().worker.receive(word_tag, MutableBuffer{}).get(); }
void tell_child(const Side& near) { near.peer.send_sync(word_tag, {}).get(); }

struct BulkLoad {
  Bulk bulk;
  bool is_from_child;
  bool is_to_other;
};

/// Runs `work` amid the bulk data, checks that, and returns its bandwidth.
double amid(const Side& near, BulkLoad load, const std::function<void()>& work) {
  static std::uint64_t seed = 0;
  const bool starts_at_child = load.is_from_child != (load.bulk == Bulk::read || load.bulk == Bulk::read_pages);
  const auto write = [now = ++seed](const Side& side) { write_pattern(side.region.bytes().first(bulk_size), now); };
  const auto check = [now = seed](const Side& side) { verify_pattern(side.region.bytes().first(bulk_size), now); };
  starts_at_child ? child::call([write] { write(far_side()); }) : write(near);

  if (!load.is_from_child) bulk_stream().emplace(near, load.bulk, load.is_to_other);
  child::start([load] {
    if (load.is_from_child) bulk_stream().emplace(far_side(), load.bulk, load.is_to_other);
    serve_until_told();
    if (!load.is_from_child) return;
    const double rate = bulk_stream()->stop();
    far_side().peer.send_sync(word_tag, std::span{&rate, 1}).get();
  });
  work();
  double rate = load.is_from_child ? 0 : bulk_stream()->stop();
  tell_child(near);
  if (load.is_from_child) near.peer.receive(word_tag, std::span{&rate, 1}).get();
  child::finish();
  starts_at_child ? check(near) : child::call([check] { check(far_side()); });
  return rate;
}

void read_tail(const Side& near, const Endpoint& peer, std::size_t size) {
  const Slice local = near.region.slice(bulk_size, size);
  const std::byte last = std::exchange(local.bytes().back(), ~local.bytes().back());
  peer.read(local, near.remote.slice(bulk_size, size)).get();
  verify(local.bytes().back() == last, "a read");
}

/// The median p99 of three runs.
double tail_us(const Side& near, const std::function<void()>& operation) {
  std::vector<double> tails(3);
  for (double& tail : tails) tail = percentile(paced_times_us(near, 200, operation), 99);
  return median(tails);
}

/// The worst of a figure over the kinds of bulk data.
struct Worst {
  void note(double figure, const BulkLoad& load) {
    if (figure <= value) return;
    value = figure;
    name = std::string{load.is_from_child ? "its " : ""} + bulk_names.at(static_cast<std::size_t>(load.bulk)) +
           (load.is_to_other ? ", other peer" : "");
  }
  double value = 0;
  std::string name;
};

}  // namespace

void behind(const std::string& lane, bool is_heap, Mode mode) {
  const Setup setup{.is_tcp = lane == "tcp", .is_heap = is_heap, .size = bulk_size + urgent_size};
  // With fewer than four CPUs, a threaded worker shares one with its application's thread.
  const bool has_four = allowed_cpus().size() >= 4;
  start_far_side(setup, {.mode = mode, .cpu = cpu_for(has_four ? Role::peer_worker : Role::worker)});
  Side near{setup, {.mode = mode, .cpu = cpu_for(has_four ? Role::worker : Role::caller)}};
  connect(near);
  connect_other(near);
  child::call([has_four] {
    pin_this_thread(has_four ? Role::peer_caller : Role::worker);
    far_side().worker.run([] { return receive_bulk(&far_side()); });
    answer_active_pings();
  });
  pin_this_thread(Role::caller);
  near.worker.run([&near] { return receive_bulk(&near); });

  const Endpoint urgent = near.peer.with_priority(Priority::urgent);
  const auto message = [&] { active_ping(near); };
  const auto small_read = [&] { read_tail(near, near.peer, sizeof(std::uint64_t)); };
  const auto urgent_read = [&] { read_tail(near, urgent, urgent_size); };
  child::start([] { serve_until_told(); });
  const double idle_message = tail_us(near, message);
  const double idle_read = tail_us(near, small_read);
  const double idle_urgent = median(paced_times_us(near, 100, urgent_read));
  tell_child(near);
  child::finish();

  std::vector<BulkLoad> loads;
  for (const Bulk bulk : {Bulk::send, Bulk::put, Bulk::read, Bulk::put_pages, Bulk::read_pages}) {
    for (const unsigned way : {0U, 1U, 2U, 3U}) loads.push_back({bulk, way % 2 != 0, way / 2 != 0});
  }
  const auto nothing = [&] { paced_times_us(near, 1000, [] {}); };
  const double alone = amid(near, {Bulk::put, false, false}, nothing);
  Worst messages, reads;
  std::vector<double> rates;
  rates.reserve(loads.size());
  for (const BulkLoad& load : loads) {
    rates.push_back(amid(near, load, [&] {
      paced_times_us(near, 20, message);  // The bulk data may not have started yet.
      messages.note(tail_us(near, message), load);
      reads.note(tail_us(near, small_read), load);
    }));
  }
  double urgent_us = 0;
  amid(near, {Bulk::read, false, false}, [&] { urgent_us = median(paced_times_us(near, 100, urgent_read)); });

  const std::string what =
      "behind: " + lane + (is_heap ? " heap" : "") + (mode == Mode::threaded ? " threaded, " : " inline, ");
  report(what + "message p99, " + messages.name, messages.value, "us", 3 * idle_message + 100);
  report(what + "read p99, " + reads.name, reads.value, "us", 3 * idle_read + 100);
  report(what + "urgent 1 MiB read, median", urgent_us, "us", 3 * idle_urgent + 100);
  report(what + "puts alone", alone, "GB/s");
  report(what + "puts amid small operations", rates.at(4), "GB/s");
}

}  // namespace weft::bench

// `weft block load`. Each client has a part of the disk to itself, and each of its slots, which has one request in
// flight, a part of that. So a client knows what every read must give.
#include <algorithm>
#include <atomic>
#include <future>
#include <iomanip>
#include <iostream>
#include <random>
#include <stdexcept>

#include "block/block.hpp"
#include "block/client.hpp"
#include "common/pattern.hpp"

namespace weft::apps::block {
namespace {

using Clock = std::chrono::steady_clock;

class Loader {
 public:
  Loader(const Context& context, const LoadFlags& flags, unsigned index)
      : flags_(flags),
        request_size_(flags.block_size * flags.blocks),
        client_(context, flags.server, flags.depth, request_size_),
        slots_(flags.depth) {
    const std::uint64_t room = client_.disk_size() - std::min(flags.offset, client_.disk_size());
    rows_ = std::min(flags.span, room) / flags.clients / flags.depth / request_size_;
    if (rows_ == 0) throw std::invalid_argument{"the disk, or --span, is too small for all the requests in flight"};
    start_ = flags.offset + index * rows_ * flags.depth * request_size_;
    places_ = shuffled(rows_ * flags.depth * flags.blocks, index);
    seeds_.resize(rows_ * flags.depth);
  }

  /// Writes, or reads and verifies, all of its part.
  void sweep(Operation operation) {
    std::vector<std::size_t> next_row(slots_.size());
    keep_busy(false, [&](std::size_t slot) {
      const std::size_t row = next_row[slot]++;
      return row < rows_ && submit(slot, row, operation);
    });
  }

  void measure(Clock::time_point end) {
    keep_busy(true, [&](std::size_t slot) {
      const Operation operation = random_() % 100 < flags_.write_percent ? Operation::write : Operation::read;
      return Clock::now() < end && submit(slot, random_() % rows_, operation);
    });
  }

  void idle() { client_.next(std::chrono::milliseconds{1}); }

  std::vector<float> read_us;
  std::vector<float> write_us;

 private:
  struct Slot {
    Operation operation = Operation::read;
    std::uint64_t seed = 0;
    std::vector<Extent> extents;
    Clock::time_point start;
  };

  void keep_busy(bool timed, const std::function<bool(std::size_t slot)>& submit_next) {
    std::size_t busy = 0;
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) busy += submit_next(slot) ? 1 : 0;
    while (busy > 0) {
      const auto answer = client_.next(std::chrono::minutes{1});
      if (!answer) throw std::runtime_error{"the server has not answered for a minute"};
      if (!answer->error.empty()) throw std::runtime_error{"the server says: " + answer->error};
      const Slot& slot = slots_.at(answer->id);
      const std::chrono::duration<float, std::micro> time = Clock::now() - slot.start;
      if (timed) (slot.operation == Operation::write ? write_us : read_us).push_back(time.count());
      if (slot.operation == Operation::read) verify(slot);
      if (!submit_next(answer->id)) --busy;
    }
  }

  bool submit(std::size_t number, std::size_t row, Operation operation) {
    const std::size_t group = row * slots_.size() + number;  // Of blocks, which are always moved together.
    if (operation == Operation::write) seeds_[group] = random_();
    Slot& slot = slots_[number];
    slot.operation = operation;
    slot.seed = seeds_[group];
    slot.extents.clear();
    for (std::size_t block = 0; block < flags_.blocks; ++block) {
      const Extent& extent =
          slot.extents.emplace_back(Extent{start_ + places_[group * flags_.blocks + block] * flags_.block_size,
                                           (block * slots_.size() + number) * flags_.block_size, flags_.block_size});
      // A read's memory is spoiled, or it could pass with what an earlier request left there.
      write_pattern(memory_of(extent), slot.seed + extent.disk_offset + (operation == Operation::read ? 1 : 0));
    }
    slot.start = Clock::now();
    client_.submit(number, operation, slot.extents);
    return true;
  }

  void verify(const Slot& slot) const {
    for (const Extent& extent : slot.extents) {
      if (const auto wrong = first_wrong_byte(memory_of(extent), slot.seed + extent.disk_offset)) {
        throw std::runtime_error{"byte " + std::to_string(extent.disk_offset + *wrong) + " is not what was written"};
      }
    }
  }

  [[nodiscard]] std::span<std::byte> memory_of(const Extent& extent) const {
    return client_.memory().subspan(extent.memory_offset, extent.size);
  }

  const LoadFlags& flags_;
  std::uint64_t request_size_;
  Client client_;
  std::vector<Slot> slots_;
  std::uint64_t rows_ = 0;  // The groups that each slot has.
  std::uint64_t start_ = 0;
  std::vector<std::uint32_t> places_;  // Where each block of each group lies.
  std::vector<std::uint64_t> seeds_;   // Of what each group holds.
  std::mt19937_64 random_{std::random_device{}()};
};

void print_figures(const char* name, std::vector<float> times_us, double seconds, std::uint64_t request_size) {
  if (times_us.empty()) return;
  std::ranges::sort(times_us);
  const double iops = static_cast<double>(times_us.size()) / seconds;
  std::cout << name << std::fixed << std::setprecision(0) << std::setw(9) << iops << " IOPS" << std::setprecision(1)
            << std::setw(9) << iops * static_cast<double>(request_size) / 1e6 << " MB/s   p50 "
            << times_us[times_us.size() / 2] << " us   p99 " << times_us[times_us.size() * 99 / 100] << " us\n";
}

}  // namespace

void load(const LoadFlags& flags) {
  const Context context;
  struct Figures {
    std::vector<float> read_us, write_us;
    Clock::time_point start, end;
  };
  std::atomic<unsigned> filling{flags.clients};
  std::vector<std::future<Figures>> clients;
  clients.reserve(flags.clients);
  for (unsigned index = 0; index < flags.clients; ++index) {
    clients.push_back(std::async(std::launch::async, [&, index] {
      std::optional<Loader> loader;
      const Result<void> filled = attempt([&] { loader.emplace(context, flags, index).sweep(Operation::write); });
      --filling;
      filled.value();
      while (filling > 0) loader->idle();  // All start their clocks together.
      const auto start = Clock::now();
      loader->measure(start +
                      std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>{flags.seconds}));
      const auto end = Clock::now();
      loader->sweep(Operation::read);
      return Figures{std::move(loader->read_us), std::move(loader->write_us), start, end};
    }));
  }

  Figures sum{{}, {}, Clock::time_point::max(), Clock::time_point::min()};
  for (auto& client : clients) {
    const Figures figures = client.get();
    sum.read_us.insert(sum.read_us.end(), figures.read_us.begin(), figures.read_us.end());
    sum.write_us.insert(sum.write_us.end(), figures.write_us.begin(), figures.write_us.end());
    sum.start = std::min(sum.start, figures.start);
    sum.end = std::max(sum.end, figures.end);
  }
  std::vector<float> all_us = sum.read_us;
  all_us.insert(all_us.end(), sum.write_us.begin(), sum.write_us.end());

  const double seconds = std::chrono::duration<double>{sum.end - sum.start}.count();
  const std::uint64_t request_size = flags.blocks * flags.block_size;
  std::cout << flags.clients << " clients, each with " << flags.depth << " requests of " << flags.blocks << " x "
            << flags.block_size << " bytes in flight\n";
  print_figures("read ", std::move(sum.read_us), seconds, request_size);
  print_figures("write", std::move(sum.write_us), seconds, request_size);
  print_figures("all  ", std::move(all_us), seconds, request_size);
  std::cout << "Every byte was verified.\n";
}

}  // namespace weft::apps::block

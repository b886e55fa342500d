// The tests of one-sided transfers: ucp_put_lat, ucp_put_bw and ucp_get.
#include "perf/workload.hpp"

namespace weft::apps::perf {
namespace {

/// One side of a list of equal elements, as a page table for each slot and the order of the pages.
template <class SliceType>
class ShuffledPages {
 public:
  ShuffledPages() = default;
  ShuffledPages(const auto& region, const Layout& layout, std::size_t page_size) : tables_(layout.slots) {
    const std::size_t count = layout.element_offsets.size();
    const std::size_t stride = layout.place_size / count;
    for (const std::size_t offset : layout.element_offsets)
      order_.push_back(static_cast<std::uint32_t>(offset / stride));
    for (std::size_t slot = 0; slot < layout.slots; ++slot) {
      tables_[slot].add(region.slice(slot * layout.slot_size, layout.slot_size), page_size, stride, count);
    }
  }

  [[nodiscard]] BasicPages<SliceType> in(std::size_t slot) const { return tables_[slot][order_]; }

 private:
  std::vector<BasicPageTable<SliceType>> tables_;
  std::vector<std::uint32_t> order_;
};

class PutOrGet final : public Workload {
 public:
  PutOrGet(Link& link, const Plan& run)
      : Workload(link, run), reads_(run.test().operation == Operation::get), paged_(run.paged()) {}

  /// Builds every slice and list now, so that the loop only posts them.
  void open() override {
    const Buffers* exposed = reads_ ? source_.get() : target_.get();
    const std::string key = link_.exchange(exposed != nullptr ? exposed->region().key().text() : "");
    local_ = reads_ ? target_.get() : source_.get();
    if (local_ == nullptr) return;

    const RemoteRegion remote = link_.context().import_key(key);
    const Layout theirs{run_, other_side(link_.role())};
    if (paged_) {
      local_pages_ = {local_->region(), local_->layout(), run_.sizes.front()};
      remote_pages_ = {remote, theirs, run_.sizes.front()};
    } else {
      make_lists(remote, theirs);
    }
    if (!ping_pong_) return;
    if (run_.target_on_gpu) {  // A counter beside the data would take a kernel to move, and a copy to read.
      signal_ = Signal::note(std::uint64_t{0});
      return;
    }
    counter_ = target_->counter();
    signal_ = Signal::add(remote.slice(theirs.counter_offset(), counter_.size()));
  }

  void drive(Iterations iterations, Meter& meter) override {
    if (ping_pong_) return ping(*this, iterations, meter);
    if (!run_.verify) return transfer(iterations, meter);
    for_each_round(iterations, [&](Iterations round) {
      await_turn();
      transfer(round, meter);
      if (reads_) verify_round(round);
      pass_turn();
    });
  }

  void serve(Iterations iterations) override {
    if (ping_pong_) return pong(*this, iterations);
    if (!run_.verify) return;
    for_each_round(iterations, [&](Iterations round) {
      if (reads_) prepare_round(round);
      pass_turn();
      await_turn();
      if (!reads_) verify_round(round);
    });
  }

  Future<void> send(std::uint64_t iteration) {
    prepare(iteration);
    const std::size_t slot = local_->layout().slot_of(iteration);
    if (!run_.list) return link_.peer().put(local_->payload(iteration), lists_[slot].front().remote, signal_);
    return paged_ ? link_.peer().put(local_pages_.in(slot), remote_pages_.in(slot), signal_)
                  : link_.peer().put(lists_[slot], signal_);
  }
  void expect(std::uint64_t iteration) {
    if (run_.target_on_gpu) {
      noted_ = link_.worker().next_note();
    } else {
      signalled_ = link_.worker().wait_counter(counter_, iteration + 1);
    }
  }
  void take(std::uint64_t iteration) {
    if (run_.target_on_gpu) {
      link_.wait(std::move(noted_));
    } else {
      link_.wait(std::move(signalled_));
    }
    if (run_.verify) verify_target(iteration);
  }

 private:
  void make_lists(const RemoteRegion& remote, const Layout& theirs) {
    lists_.resize(theirs.slots);
    for (std::size_t slot = 0; slot < theirs.slots; ++slot) {
      for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
        const std::size_t size = run_.sizes[element];
        lists_[slot].emplace_back(local_->region().slice(local_->layout().offset(slot, element), size),
                                  remote.slice(theirs.offset(slot, element), size));
      }
    }
  }

  Future<void> read(std::uint64_t iteration) {
    const std::size_t slot = local_->layout().slot_of(iteration);
    if (!run_.list) return link_.peer().read(local_->payload(iteration), lists_[slot].front().remote, signal_);
    return paged_ ? link_.peer().read(local_pages_.in(slot), remote_pages_.in(slot), signal_)
                  : link_.peer().read(lists_[slot], signal_);
  }

  void transfer(Iterations iterations, Meter& meter) {
    const auto run = [&](auto post) { stream(std::span{in_flight_}, iterations, meter, post, just_wait); };
    if (reads_) return run([this](std::uint64_t iteration) { return read(iteration); });
    run([this](std::uint64_t iteration) { return send(iteration); });
    link_.peer().flush().get();
  }

  bool reads_;
  bool paged_;
  const Buffers* local_ = nullptr;
  std::vector<std::vector<Element>> lists_;  // One for each slot.
  ShuffledPages<Slice> local_pages_;
  ShuffledPages<RemoteSlice> remote_pages_;
  Signal signal_;  // None, but in a ping-pong.
  Slice counter_;
  Future<std::uint64_t> signalled_;
  Future<Note> noted_;
};

}  // namespace

std::unique_ptr<Workload> make_put_or_get(Link& link, const Plan& run) { return std::make_unique<PutOrGet>(link, run); }

}  // namespace weft::apps::perf

// The tests of one-sided transfers: ucp_put_lat, ucp_put_bw and ucp_get.
#include "perf/workload.hpp"

namespace weft::apps::perf {
namespace {

class PutOrGet final : public Workload {
 public:
  PutOrGet(Link& link, const Plan& run) : Workload(link, run), reads_(run.test().operation == Operation::get) {}

  /// Builds every slice and list now, so that the loop only posts them.
  void open() override {
    const Buffers* exposed = reads_ ? source_.get() : target_.get();
    const std::string key = link_.exchange(exposed != nullptr ? exposed->region().key().text() : "");
    local_ = reads_ ? target_.get() : source_.get();
    if (local_ == nullptr) return;

    const RemoteRegion remote = link_.context().import_key(key);
    const Layout theirs{run_, link_.role() == Role::client ? Role::server : Role::client};
    lists_.resize(theirs.slots);
    for (std::size_t slot = 0; slot < theirs.slots; ++slot) {
      for (std::size_t element = 0; element < run_.sizes.size(); ++element) {
        const std::size_t size = run_.sizes[element];
        lists_[slot].emplace_back(local_->region().slice(local_->layout().offset(slot, element), size),
                                  remote.slice(theirs.offset(slot, element), size));
      }
    }
    if (!ping_pong_) return;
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
      if (reads_) {
        for (std::uint64_t iteration = round.first; iteration < round.end; ++iteration) prepare(iteration);
      }
      pass_turn();
      await_turn();
      if (!reads_) verify_round(round);
    });
  }

  Future<void> send(std::uint64_t iteration) {
    prepare(iteration);
    const std::vector<Element>& list = lists_[local_->layout().slot_of(iteration)];
    return run_.list ? link_.peer().put(list, signal_)
                     : link_.peer().put(local_->payload(iteration), list.front().remote, signal_);
  }
  void expect(std::uint64_t iteration) { signalled_ = link_.worker().wait_counter(counter_, iteration + 1); }
  void take(std::uint64_t iteration) {
    link_.wait(std::move(signalled_));
    if (run_.verify) verify_target(iteration);
  }

 private:
  Future<void> read(std::uint64_t iteration) {
    const std::vector<Element>& list = lists_[local_->layout().slot_of(iteration)];
    return run_.list ? link_.peer().read(list, signal_)
                     : link_.peer().read(local_->payload(iteration), list.front().remote, signal_);
  }

  void transfer(Iterations iterations, Meter& meter) {
    const auto run = [&](auto post) { stream(std::span{in_flight_}, iterations, meter, post, just_wait); };
    if (reads_) return run([this](std::uint64_t iteration) { return read(iteration); });
    run([this](std::uint64_t iteration) { return send(iteration); });
    link_.peer().flush().get();
  }

  /// The server sees nothing of a transfer, so to verify, the sides take turns: a window of operations at a time.
  template <class Function>
  void for_each_round(Iterations iterations, Function function) const {
    for (std::uint64_t first = iterations.first; first < iterations.end; first += run_.window) {
      function(Iterations{first, std::min(first + run_.window, iterations.end)});
    }
  }

  void verify_round(Iterations round) {
    for (std::uint64_t iteration = round.first; iteration < round.end; ++iteration) verify_target(iteration);
  }

  bool reads_;
  const Buffers* local_ = nullptr;
  std::vector<std::vector<Element>> lists_;  // One for each slot.
  Signal signal_;                            // None, but in a ping-pong.
  Slice counter_;
  Future<std::uint64_t> signalled_;
};

}  // namespace

std::unique_ptr<Workload> make_put_or_get(Link& link, const Plan& run) { return std::make_unique<PutOrGet>(link, run); }

}  // namespace weft::apps::perf

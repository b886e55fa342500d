// The tests of atomics: ucp_add, ucp_fadd, ucp_swap and ucp_cswap. In each, iteration i takes the word from i to i + 1.
#include "perf/workload.hpp"

namespace weft::apps::perf {
namespace {

class Atomic final : public Workload {
 public:
  Atomic(Link& link, const Plan& run) : Workload(link, run), answers_(run.window) {}

  void open() override {
    const std::string key = link_.exchange(target_ ? target_->region().key().text() : "");
    if (target_) return;
    word_ = link_.context().import_key(key).slice(Layout{run_, Role::server}.counter_offset(), sizeof(std::uint64_t));
  }

  void drive(Iterations iterations, Meter& meter) override {
    const auto run = [&](auto post) {
      stream(std::span{answers_}, iterations, meter, post,
             [this](std::uint64_t iteration, Future<std::uint64_t>& answer) {
               const std::uint64_t before = answer.get();
               if (run_.verify) verify_number(iteration, "the value returned", before, iteration);
             });
    };
    const Endpoint& peer = link_.peer();
    switch (run_.test().operation) {
      case Operation::swap:
        run([&](std::uint64_t iteration) { return peer.swap(word_, iteration + 1); });
        break;
      case Operation::compare_swap:
        run([&](std::uint64_t iteration) { return peer.compare_swap(word_, iteration, iteration + 1); });
        break;
      default:
        run([&](std::uint64_t /*iteration*/) { return peer.fetch_add(word_, 1); });
    }
    if (run_.verify) pass_turn();
  }

  void serve(Iterations iterations) override {
    if (!run_.verify) return;
    await_turn();
    std::uint64_t word = 0;
    target_->memory().read(target_->layout().counter_offset(), std::as_writable_bytes(std::span{&word, 1}));
    verify_number(iterations.end - 1, "the word", word, iterations.end);
  }

 private:
  RemoteSlice word_;
  std::vector<Future<std::uint64_t>> answers_;
};

}  // namespace

std::unique_ptr<Workload> make_atomic(Link& link, const Plan& run) { return std::make_unique<Atomic>(link, run); }

}  // namespace weft::apps::perf

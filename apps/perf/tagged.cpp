// The tests of tagged messages: tag_lat, tag_bw, tag_sync_lat and tag_sync_bw.
#include "common/conversation.hpp"
#include "perf/workload.hpp"

namespace weft::apps::perf {
namespace {

class Tagged final : public Workload {
 public:
  // A wildcard takes none of the texts between the sides: messages match in order, and each receive has its message.
  Tagged(Link& link, const Plan& run)
      : Workload(link, run),
        synchronous_(run.test().operation == Operation::tag_sync),
        match_((run.wildcard ? Match::any() : Match{data_tag}).from(link.peer())),
        receives_(run.window) {}

  void drive(Iterations iterations, Meter& meter) override {
    if (ping_pong_) return ping(*this, iterations, meter);
    stream_messages(iterations, meter, [this](std::uint64_t iteration) { return send(iteration); });
  }

  void serve(Iterations iterations) override {
    if (ping_pong_) return pong(*this, iterations);
    NoMeter untimed;
    stream(
        std::span{receives_}, iterations, untimed, [this](std::uint64_t iteration) { return receive(iteration); },
        [this](std::uint64_t iteration, Future<Message>& future) { check(iteration, future.get()); });
    pass_turn();
  }

  Future<void> send(std::uint64_t iteration) {
    prepare(iteration);
    const ConstBuffer& payload = source_->payload(iteration);
    return synchronous_ ? link_.peer().send_sync(data_tag, payload) : link_.peer().send(data_tag, payload);
  }
  void expect(std::uint64_t iteration) { receives_.front() = receive(iteration); }
  void take(std::uint64_t iteration) { check(iteration, receives_.front().get()); }

 private:
  Future<Message> receive(std::uint64_t iteration) {
    if (run_.unexpected) {
      while (!link_.worker().probe(match_).get()) link_.idle();
    }
    return link_.worker().receive(match_, target_->payload(iteration));
  }

  void check(std::uint64_t iteration, const Message& message) {
    if (!run_.verify) return;
    verify_number(iteration, "the size", message.size, run_.sizes.front());
    verify_target(iteration);
  }

  bool synchronous_;
  Match match_;
  std::vector<Future<Message>> receives_;
};

}  // namespace

std::unique_ptr<Workload> make_tagged(Link& link, const Plan& run) { return std::make_unique<Tagged>(link, run); }

}  // namespace weft::apps::perf

// Waiting is counted in pauses with no report, so it reads no clock.
#include "checker/director.hpp"

namespace weft::checker {
namespace {

constexpr Duration quiet_pause = 20ms;
/// Far beyond what anything needs on a busy machine.
constexpr Duration longest_silence = 20s;

}  // namespace

void Director::start(const Part& part) {
  trace(name_of(part.node), " starts, with blocks of ", part.block_size, " bytes and memory of kind ",
        static_cast<int>(part.memory));
  stage_.start(part);
}

const Call& Director::order(NodeIndex node, const Order& order) {
  if (order.stop_after != Duration{}) {
    resume(node);
    stopped_.set(node);
    stopping_.set(node);
  }
  const Call& call = model_.on_order(node, order);
  trace(call);
  stage_.tell(node, call);
  return call;
}

void Director::await_stop(NodeIndex node) {
  if (stopping_[node]) stage_.await_stop(node);
  stopping_.reset(node);
}

void Director::resume(NodeIndex node) {
  if (!stopped_[node]) return;
  await_stop(node);
  trace(name_of(node), " goes on");
  stopped_.reset(node);
  stage_.resume(node);
}

void Director::resume_all() {
  for (NodeIndex node = 0; node < most_nodes; ++node) resume(node);
}

void Director::kill(NodeIndex node) {
  trace(name_of(node), " is killed");
  ++tally_["a node killed"];
  stopped_.reset(node);
  stopping_.reset(node);
  stage_.kill(node);
  model_.on_killed(node);
}

bool Director::pause(Duration longest) {
  const std::vector<Report> reports = stage_.run(longest);
  for (const Report& report : reports) {
    trace(report);
    model_.on_report(report);
  }
  return !reports.empty();
}

const Call& Director::await_alone(const Call& call) {
  resume(call.node);
  wait_until(call, call.ended, stopped_.any() ? " hangs behind a node that is stopped" : " hangs");
  return call;  // NOLINT(bugprone-return-const-ref-from-parameter): the model owns every call.
}

const Call& Director::await(const Call& call) {
  resume(owner);
  return await_alone(call);
}

void Director::await_signal(const Call& move) {
  resume(owner);
  wait_until(move, move.signalled, " has lost its signal");
}

void Director::wait_until(const Call& call, const Time& known, std::string_view complaint) {
  for (Duration silence{}; known == not_yet;) {
    if (silence > longest_silence) throw Violation{in_words(call, complaint)};
    if (!pause(quiet_pause)) silence += quiet_pause;
  }
}

}  // namespace weft::checker

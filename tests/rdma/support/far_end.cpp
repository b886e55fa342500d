// The server changes links itself, and keeps the worker in a child, which a test may have killed.
#include "rdma/support/far_end.hpp"

#include "processes/child.hpp"
#include "rdma/support/orders.hpp"
#include "rdma/support/rig.hpp"
#include "support/pair.hpp"

#include <sstream>

namespace weft::test {
namespace {

std::string as_answer(const ::testing::AssertionResult& result) { return result ? "yes" : result.message(); }

class FarEnd {
 public:
  explicit FarEnd(const Settings& settings) : side_(settings, Mode::threaded) { echo(side_.worker); }

  [[nodiscard]] std::string introduction() const {
    return std::to_string(listener_.port()) + ' ' + grant_.key().text() + ' ' + word_.key().text();
  }

  std::string obey(const std::string& verb, std::uint64_t seed) {
    const std::span<std::byte> bytes = memory_.bytes();
    if (verb == "holds") return as_answer(holds(bytes, seed));
    if (verb == "untouched") return as_answer(untouched(bytes));
    if (verb == "word") return std::to_string(load_word(word_.bytes()));
    if (verb == "verdict") return must(verdict_);
    if (verb == "fill") {
      fill(bytes, seed);
    } else if (verb == "expect") {
      verdict_ = side_.worker.wait_counter(word_, load_word(word_.bytes()) + 1).then([=](std::uint64_t /*value*/) {
        return as_answer(holds(bytes, seed));
      });
    } else if (verb == "revoke") {
      must(grant_.revoke());
      clear(bytes);
    } else {
      throw std::invalid_argument("no such order");
    }
    return {};
  }

 private:
  /// Ends with the worker, or with its peer.
  static Future<void> echo(const Worker& worker) {
    for (;;) {
      const OwnedMessage message = co_await worker.receive(Match::any());
      co_await message.source.send(message.tag, message.bytes);
    }
  }

  Side side_;
  Region memory_ = side_.memory(Memory::heap, far_memory_size);
  Grant grant_ = memory_.grant();
  Region word_ = side_.memory(Memory::heap, 8);
  Listener listener_ = side_.worker.listen("0.0.0.0:0");
  Future<std::string> verdict_;
};

void be_far_end(const Channel& server) {
  std::optional<FarEnd> end;
  while (const std::optional<std::string> order = server.next_command()) {
    const Result<std::string> answer = attempt([&] {
      std::istringstream words{*order};
      std::string verb;
      words >> verb;
      if (verb == "start") {
        Settings settings;
        for (std::string name, value; words >> name >> value;) settings.set(name, value);
        return end.emplace(settings).introduction();
      }
      std::uint64_t seed = 0;
      words >> seed;
      return end.value().obey(verb, seed);
    });
    server.tell(answer ? '+' + *answer : '-' + answer.message());
  }
}

}  // namespace

void serve_far_end() {
  std::optional<Child> child;
  serve_orders([&](const std::string& order) -> std::string {
    std::istringstream words{order};
    std::string verb;
    words >> verb;
    if (int fault = 0, rail = 0, is_on = 0; verb == "fault" && words >> fault >> rail >> is_on) {
      set_fault(static_cast<Fault>(fault), rail, is_on != 0);
    } else if (verb == "mend") {
      mend_all_faults();
    } else if (verb == "kill") {
      if (child) child->kill();
      child.reset();
    } else {
      if (!child) child.emplace([](const Channel& server) { be_far_end(server); });
      child->tell(order);
      const std::string answer = child->hear();
      if (!answer.starts_with('+')) throw std::runtime_error(answer.substr(1));
      return answer.substr(1);
    }
    return {};
  });
  mend_all_faults();
}

}  // namespace weft::test

// A process that is not killed serves for the next seed too, with a new context.
#include "checker/processes/process_stage.hpp"

#include "checker/words.hpp"
#include "processes/holdings.hpp"
#include "processes/party.hpp"

#include <iostream>

namespace weft::checker {
namespace {

class ProcessStage final : public Stage {
 public:
  ProcessStage(std::string transports, Spawn spawn) : transports_(std::move(transports)), spawn_(spawn) {}

  ::testing::AssertionResult check(std::uint64_t seed, const Scale& scale, Tally& tally) {
    rng_ = test::Rng{seed};
    trace_.clear();
    try {
      check_memory(*this, scale, rng_, tally);
      end_parts();
      return ::testing::AssertionSuccess();
    } catch (const std::exception& exception) {
      return ::testing::AssertionFailure() << '\n' << trace_ << "seed " << seed << ": " << exception.what();
    }
  }

 private:
  void start(const Part& part) override {
    std::unique_ptr<test::Child>& child = children_.at(part.node);
    if (!child) child = spawn_();
    const Settings settings{{"transports", transports_},
                            {"paths", rng_.pick({"auto", "auto", "1", "4"})},
                            {"min_chunk", rng_.pick({"auto", "16 KiB"})},
                            {"packing", rng_.pick({"auto", "auto", "auto", "always", "never"})},
                            {"shm_copy", rng_.pick({"auto", "auto", "auto", "ring"})},
                            {"spin", "20us"},
                            {"connect_timeout", "30s"},
                            {"log", "off"}};
    const Mode mode = rng_.pick({Mode::threaded, Mode::inline_progress});
    trace_ += mode == Mode::threaded ? "  threaded" : "  inline";
    for (const auto& [name, value] : settings.entries()) trace_ += in_words(", ", name, " = ", value);
    trace_ += '\n';

    tell_plain(*child, part);
    test::tell_settings(*child, settings);
    test::tell_choice(*child, mode);
    child->tell(owners_address_);
    const std::string address = child->hear();
    if (part.node == owner) owners_address_ = address;
    playing_.push_back(child.get());
  }

  void tell(NodeIndex node, const Order& order) override { tell_plain(*children_.at(node), order); }

  std::vector<Report> run(Duration longest) override {
    std::vector<Report> reports;
    if (!test::Channel::any_has_news(playing_, longest)) return reports;
    for (const test::Channel* child : playing_) {
      while (test::Channel::any_has_news({child}, {})) reports.push_back(plain_from<Report>(child->hear()));
    }
    return reports;
  }

  void await_stop(NodeIndex node) override { children_.at(node)->await_stop(); }
  void resume(NodeIndex node) override { children_.at(node)->resume(); }

  void kill(NodeIndex node) override {
    std::erase(playing_, children_.at(node).get());
    std::exchange(children_.at(node), nullptr)->kill();
  }

  [[nodiscard]] bool is_tracing() const override { return true; }
  void trace(const std::string& line) override { trace_ += line + '\n'; }

  void end_parts() {
    for (const test::Channel* child : playing_) child->tell("");
    for (const test::Channel* child : std::exchange(playing_, {})) {
      while (!child->hear().empty()) continue;
    }
  }

  std::string transports_;
  Spawn spawn_;
  test::Rng rng_{0};
  std::string trace_;
  std::string owners_address_;
  std::array<std::unique_ptr<test::Child>, most_nodes> children_;
  std::vector<const test::Channel*> playing_;
};

}  // namespace

Scale real_scale(std::vector<MemoryKind> pool_memory, std::vector<MemoryKind> peer_memory) {
  using test::KiB;
  Scale scale{.block_sizes = {1000, 32 * KiB, 96 * KiB + 8, 256 * KiB},
              .pool_memory = std::move(pool_memory),
              .peer_memory = std::move(peer_memory),
              .paces = {100us, 400us, 1500us},
              .orders = 190};
  if (test::emulated) {
    scale.block_sizes = {1000, 8 * KiB, 32 * KiB + 8};
    scale.paces = {3ms, 20ms};
  }
  return scale;
}

void check_processes(const std::string& transports, const Scale& scale, Spawn spawn) {
  const std::size_t first = test::count_from("TEST_SEED", 1);
  const std::size_t count = test::count_from("TEST_SEEDS", test::sanitized || test::emulated ? 2 : 8);
  ProcessStage stage{transports, spawn};
  Tally tally;
  for (std::uint64_t seed = first; seed < first + count; ++seed) ASSERT_TRUE(stage.check(seed, scale, tally));
  for (const auto& [name, times] : tally) std::cout << times << '\t' << name << '\n';
}

}  // namespace weft::checker

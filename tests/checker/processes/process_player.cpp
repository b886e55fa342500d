// The main thread obeys and polls. So an inline worker starts each operation inside its call, and a threaded one gets
// it through the mailbox.
#include "checker/processes/process_player.hpp"

#include "processes/party.hpp"

#include <csignal>
#include <ctime>
#include <thread>

namespace weft::checker {
namespace {

/// Stops this process after a time. The kernel's timer finds it wherever it is, so also in the middle of a copy.
class StopTimer {
 public:
  explicit StopTimer(Stopper stopper) : stopper_(stopper) {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGSTOP;
    if (::timer_create(CLOCK_MONOTONIC, &event, &timer_) != 0)
      throw std::system_error(errno, std::generic_category(), "timer_create");
  }
  StopTimer(const StopTimer&) = delete;
  StopTimer& operator=(const StopTimer&) = delete;
  ~StopTimer() { ::timer_delete(timer_); }

  void set(Duration delay) {
    if (stopper_ != nullptr) {
      thread_ = std::jthread{[delay, stop = stopper_] {
        std::this_thread::sleep_for(delay);
        stop();
      }};
      return;
    }
    const itimerspec when{.it_interval = {}, .it_value = {delay / 1s, (delay % 1s).count()}};
    ::timer_settime(timer_, 0, &when, nullptr);
  }

 private:
  Stopper stopper_;
  timer_t timer_{};
  std::jthread thread_;
};

class ProcessPlayer final : Surroundings {
 public:
  ProcessPlayer(const test::Channel& parent, const Part& part, MemoryMaker maker, Stopper stopper)
      : parent_(parent),
        make_memory_(maker),
        settings_(test::hear_settings(parent)),
        mode_(test::hear_choice<Mode>(parent)),
        owners_address_(parent.hear()),
        stop_timer_(stopper),
        player_(*this, part, settings_, mode_) {
    if (part.node == owner) {
      listener_ = player_.worker().listen();
      accepted_ = listener_.accept();
    }
    parent.tell(part.node == owner ? listener_.address() : "");
  }

  void play() {
    for (;;) {
      const bool has_worked = player_.worker().progress();
      for (; accepted_.valid() && accepted_.ready(); accepted_ = listener_.accept()) player_.adopt(accepted_.get());
      player_.poll();
      if (!test::Channel::any_has_news({&parent_}, has_worked ? 0us : 150us)) continue;
      const std::string text = parent_.hear();
      if (text.empty()) return;
      player_.obey(plain_from<Order>(text));
    }
  }

 private:
  void report(const Report& report) override { tell_plain(parent_, report); }
  Future<Endpoint> dial() override { return player_.worker().connect(owners_address_); }
  void stop_after(Duration delay) override { stop_timer_.set(delay); }
  std::unique_ptr<Memory> make_memory(const Context& context, MemoryKind kind, std::size_t size) override {
    return make_memory_(context, kind, size);
  }

  const test::Channel& parent_;
  MemoryMaker make_memory_;
  Settings settings_;
  Mode mode_;
  std::string owners_address_;
  StopTimer stop_timer_;
  Player player_;
  Listener listener_;
  Future<Endpoint> accepted_;
};

}  // namespace

void play_parts(const test::Channel& parent, MemoryMaker make_memory, Stopper stopper) {
  while (const std::optional<std::string> part = parent.next_command()) {
    ProcessPlayer{parent, plain_from<Part>(*part), make_memory, stopper}.play();
    parent.tell("");
  }
}

}  // namespace weft::checker

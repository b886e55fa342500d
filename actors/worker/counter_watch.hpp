// The waits for counters on one worker. A peer that has a counter mapped moves it without this worker's help, so the
// worker polls the words, and asks for the context's counter bell before it sleeps.
#pragma once

#include <boost/intrusive/set.hpp>

#include "engine/memory/key_table.hpp"
#include "engine/runtime/event_loop.hpp"

namespace weft::detail {

class CounterWatch final : Poller {
 public:
  class Wait : public boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
   public:
    Wait(std::uint64_t* counter, std::uint64_t goal) noexcept : word(counter), target(goal) {}
    virtual void on_reached(std::uint64_t value) = 0;
    /// Sequentially consistent: it sees the data before the signal, and follows the announcement of sleep.
    [[nodiscard]] std::uint64_t value() const noexcept { return std::atomic_ref{*word}.load(); }

    std::uint64_t* word;
    std::uint64_t target;

   protected:
    ~Wait() = default;
  };

  /// An RDMA card's atomics ring no bell. With `has_silent_writers`, a sleeping worker looks once a millisecond.
  CounterWatch(EventLoop& loop, KeyTable& keys, bool has_silent_writers);
  ~CounterWatch() { disarm(); }

  void add(Wait& wait) {
    waits_.insert(wait);
    activate();
  }

 private:
  struct ByWordAndTarget {
    bool operator()(const Wait& left, const Wait& right) const noexcept {
      return left.word != right.word ? std::less<>{}(left.word, right.word) : left.target < right.target;
    }
  };

  bool poll() override;
  WakeUp arm() override;
  void disarm() final;
  void on_bell();
  void look();

  KeyTable& keys_;
  boost::intrusive::multiset<Wait, boost::intrusive::constant_time_size<false>,
                             boost::intrusive::compare<ByWordAndTarget>>
      waits_;
  bool is_counted_asleep_ = false;
  bool has_silent_writers_;
  Fd edges_;
  Watch watch_;
  Timer look_{Callback::to<&CounterWatch::look>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail

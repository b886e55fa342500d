// What one worker keeps on the cards, for all its lanes: buffers, completion queues, and an ear for the cards' events.
#pragma once

#include "transports/verbs/completion_queue.hpp"

namespace weft::detail::verbs {

class WorkerResources : public std::enable_shared_from_this<WorkerResources>, Immovable {
 public:
  class Listener : public Link<Listener> {
   public:
    /// The bell has rung. It may have been for another.
    virtual void on_wakeup() = 0;

   protected:
    ~Listener() = default;
  };

  WorkerResources(EventLoop& its_loop, std::shared_ptr<CardRegistry> its_cards);
  ~WorkerResources();

  /// One with room for that many more completions. Throws.
  CompletionQueue& queue_on(const std::shared_ptr<Card>& card, unsigned completions);
  /// Hands out all that has completed so far.
  void drain();

  /// Throws.
  void add(Listener& listener);
  /// An eventfd that any thread may ring, once there is a listener.
  [[nodiscard]] const std::shared_ptr<Fd>& wakeup() const noexcept { return wakeup_; }

  EventLoop& loop;
  const std::shared_ptr<CardRegistry> cards;
  BufferPool buffers;

 private:
  class AsyncEventWatch;
  void on_wakeup();

  std::shared_ptr<Fd> wakeup_;
  std::optional<Watch> wakeup_watch_;
  List<Listener> listeners_;
  std::vector<std::unique_ptr<AsyncEventWatch>> event_watches_;
  std::vector<std::unique_ptr<CompletionQueue>> queues_;
};

}  // namespace weft::detail::verbs

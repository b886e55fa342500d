// What one worker keeps on the cards, for all its lanes: buffers, completion queues, and watches on the cards' events.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/verbs/completion_queue.hpp"

namespace weft::detail::verbs {

class WorkerResources : public std::enable_shared_from_this<WorkerResources>, Immovable {
 public:
  class Listener : public Link<Listener> {
   public:
    /// A card has had an event, or an address has been resolved. It may concern another listener.
    virtual void on_wakeup() = 0;

   protected:
    ~Listener() = default;
  };

  WorkerResources(EventLoop& its_loop, std::shared_ptr<CardRegistry> its_cards);
  ~WorkerResources();

  /// Returns a completion queue with room for that many more completions. Throws.
  CompletionQueue& queue_on(const std::shared_ptr<Card>& card, unsigned completions);
  /// Hands out all that has completed so far.
  void drain();

  /// Throws if the first listener's eventfd cannot be made. Destroying a listener removes it.
  void add(Listener& listener);
  /// The eventfd through which any thread wakes the listeners. It is null until there is one.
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

inline WorkerResources& resources_of(const Environment& environment) noexcept {
  return *static_cast<WorkerResources*>(environment.transport_state);
}

}  // namespace weft::detail::verbs

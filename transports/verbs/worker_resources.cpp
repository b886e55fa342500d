// Opening completion queues as they are needed, and passing the cards' events on.
#include "transports/verbs/worker_resources.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>

namespace weft::detail::verbs {
namespace {
/// Each further queue on a card is twice as large, up to here.
constexpr unsigned first_queue = 4096, largest_queue = 128 * 1024;
}  // namespace

/// Every worker watches a card's one event descriptor. Whichever reads an event tells the others.
class WorkerResources::AsyncEventWatch : Immovable {
 public:
  AsyncEventWatch(WorkerResources& resources, std::shared_ptr<Card> heard)
      : card(std::move(heard)),
        wakeup_(resources.wakeup_->get()),
        events_(duplicate(card->context()->async_fd)),
        watch_(resources.loop, events_.get(), Callback::to<&AsyncEventWatch::on_readable>(this)) {
    card->add_listener(wakeup_);
    on_readable();
  }
  ~AsyncEventWatch() { card->remove_listener(wakeup_); }

  const std::shared_ptr<Card> card;
  unsigned next_size = first_queue;

 private:
  static Fd duplicate(int fd) {
    Fd copy{::fcntl(fd, F_DUPFD_CLOEXEC, 0)};
    if (!copy) throw_system_error("watch an RDMA device");
    return copy;
  }
  void on_readable() {
    card->read_events();
    if (!card->is_dead()) watch_.await_readable();
  }

  int wakeup_;
  Fd events_;
  Watch watch_;
};

WorkerResources::WorkerResources(EventLoop& its_loop, std::shared_ptr<CardRegistry> its_cards)
    : loop(its_loop), cards(std::move(its_cards)) {}

WorkerResources::~WorkerResources() = default;

CompletionQueue& WorkerResources::queue_on(const std::shared_ptr<Card>& card, unsigned completions) {
  for (const auto& queue : queues_) {
    if (&queue->card() == card.get() && queue->has_room(completions)) return *queue;
  }
  auto watch = std::ranges::find(event_watches_, card, &AsyncEventWatch::card);
  if (watch == event_watches_.end())
    watch = event_watches_.insert(watch, std::make_unique<AsyncEventWatch>(*this, card));
  buffers.fit(*card);
  const unsigned size = std::min((*watch)->next_size, static_cast<unsigned>(card->limits().max_cqe));
  queues_.push_back(std::make_unique<CompletionQueue>(loop, card, buffers, size));
  (*watch)->next_size = std::min(2 * size, largest_queue);
  return *queues_.back();
}

void WorkerResources::drain() {
  // NOLINTNEXTLINE(modernize-loop-convert): it may grow.
  for (std::size_t index = 0; index < queues_.size(); ++index) queues_[index]->drain();
}

void WorkerResources::add(Listener& listener) {
  if (!wakeup_watch_) {
    wakeup_ = std::make_shared<Fd>(make_event_fd());
    wakeup_watch_.emplace(loop, wakeup_->get(), Callback::to<&WorkerResources::on_wakeup>(this));
    wakeup_watch_->await_readable();
  }
  listeners_.push_back(listener);
}

void WorkerResources::on_wakeup() {
  eventfd_t rings = 0;
  ::eventfd_read(wakeup_->get(), &rings);
  wakeup_watch_->await_readable();
  for (Listener& listener : listeners_) listener.on_wakeup();
}

}  // namespace weft::detail::verbs

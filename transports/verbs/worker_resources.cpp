// Opening completion queues as they are needed, and passing the cards' events on.
#include "transports/verbs/worker_resources.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>

#include "transports/verbs/support.hpp"

namespace weft::detail::verbs {
namespace {
/// Each further queue on a card is twice as large, up to here.
constexpr unsigned first_queue = 4096, largest_queue = 128 * 1024;
}  // namespace

/// Every worker watches a card's one event descriptor. Whichever reads an event tells the others.
class WorkerResources::Ear : Immovable {
 public:
  Ear(WorkerResources& hub, std::shared_ptr<Card> heard)
      : card(std::move(heard)),
        bell_(hub.bell_->get()),
        events_(duplicate(card->context()->async_fd)),
        watch_(hub.loop, events_.get(), Callback::to<&Ear::on_readable>(this)) {
    card->add_listener(bell_);
    on_readable();
  }
  ~Ear() { card->remove_listener(bell_); }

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

  int bell_;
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
  auto ear = std::ranges::find(ears_, card, &Ear::card);
  if (ear == ears_.end()) ear = ears_.insert(ear, std::make_unique<Ear>(*this, card));
  buffers.fit(*card);
  const unsigned size = std::min((*ear)->next_size, static_cast<unsigned>(card->limits().max_cqe));
  queues_.push_back(std::make_unique<CompletionQueue>(loop, card, buffers, size));
  (*ear)->next_size = std::min(2 * size, largest_queue);
  return *queues_.back();
}

void WorkerResources::drain() {
  // NOLINTNEXTLINE(modernize-loop-convert): it may grow.
  for (std::size_t index = 0; index < queues_.size(); ++index) queues_[index]->drain();
}

void WorkerResources::add(Listener& listener) {
  if (!bell_watch_) {
    bell_ = std::make_shared<Fd>(make_event_fd());
    bell_watch_.emplace(loop, bell_->get(), Callback::to<&WorkerResources::on_bell>(this));
    bell_watch_->await_readable();
  }
  listeners_.push_back(listener);
}

void WorkerResources::on_bell() {
  eventfd_t rings = 0;
  ::eventfd_read(bell_->get(), &rings);
  bell_watch_->await_readable();
  for (Listener& listener : listeners_) listener.on_bell();
}

std::shared_ptr<WorkerResources> make_worker_resources(EventLoop& loop, std::shared_ptr<CardRegistry> cards) {
  return std::make_shared<WorkerResources>(loop, std::move(cards));
}

}  // namespace weft::detail::verbs

// What one worker keeps on the cards, for all its lanes: buffers, completion queues, and watches on the cards' events.
#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>

#include "transports/api/environment.hpp"
#include "transports/verbs/completion_queue.hpp"
#include "transports/verbs/registrar.hpp"

namespace weft::detail::verbs {

class WorkerResources : public std::enable_shared_from_this<WorkerResources>, Immovable {
 public:
  class Listener : public Link<Listener> {
   public:
    /// A card has had an event, an address has been resolved, or memory has been registered. It may concern another
    /// listener.
    virtual void on_wakeup() = 0;

   protected:
    ~Listener() = default;
  };

  /// Calls back from the loop, once for each `await`, when a task of the registrar's may be done.
  class TaskWait final : Listener {
   public:
    TaskWait(WorkerResources& resources, Callback on_progress) noexcept
        : resources_(resources), on_progress_(on_progress) {}
    void await() {
      if (!is_linked()) resources_.add(*this);
    }

   private:
    void on_wakeup() override { resources_.loop.defer(resume_); }
    void resume() {
      unlink();
      on_progress_();
    }

    WorkerResources& resources_;
    Callback on_progress_;
    Deferred resume_{Callback::to<&TaskWait::resume>(this)};
  };

  WorkerResources(EventLoop& its_loop, std::shared_ptr<CardRegistry> its_cards)
      : loop(its_loop), cards(std::move(its_cards)) {}

  /// Returns a completion queue with room for that many more completions. Throws.
  CompletionQueue& queue_on(const std::shared_ptr<Card>& card, unsigned completions) {
    for (const auto& queue : queues_) {
      if (&queue->card() == card.get() && queue->has_room(completions)) return *queue;
    }
    CardWatch& known = watch(card);
    if (!known.receives) known.receives.emplace(card, buffers);
    const unsigned size = std::min(known.next_size - 1, static_cast<unsigned>(card->limits().max_cqe));
    queues_.push_back(std::make_unique<CompletionQueue>(loop, card, buffers, *known.receives, size));
    known.next_size = std::min(2 * known.next_size, largest_queue);
    return *queues_.back();
  }

  /// The listeners hear of that card's events from now on. Throws.
  void listen_to(const std::shared_ptr<Card>& card) { watch(card); }

  /// A card's ports as of its last event. Describing them is slow, so all lanes share the answer. Throws.
  std::span<const PortDescription> ports_of(const std::shared_ptr<Card>& card, const Config& config) {
    CardWatch& known = watch(card);
    if (const std::uint64_t events = card->port_events(); known.ports.empty() || known.described_at != events) {
      known.ports = describe_ports(card->context(), config);
      known.described_at = events;
    }
    return known.ports;
  }

  [[nodiscard]] Site site_of_gpu(std::uint8_t device) {
    if (device >= gpu_sites_.size()) gpu_sites_.resize(device + 1U);
    std::optional<Site>& site = gpu_sites_[device];
    if (!site) site = detail::site_of_gpu(Gpus::get()->pci_address(device));
    return *site;
  }

  /// Hands out all that has completed so far.
  void drain() {
    // NOLINTNEXTLINE(modernize-loop-convert): it may grow.
    for (std::size_t index = 0; index < queues_.size(); ++index) queues_[index]->drain();
  }

  /// Throws if the first listener's eventfd cannot be made. Destroying a listener removes it.
  void add(Listener& listener) {
    if (!wakeup_watch_) {
      wakeup_ = std::make_shared<Fd>(make_event_fd());
      wakeup_watch_.emplace(loop, wakeup_->get(), Callback::to<&WorkerResources::on_wakeup>(this));
      wakeup_watch_->await_readable();
    }
    listeners_.push_back(listener);
  }

  /// The eventfd through which any thread wakes the listeners. It is null until there is one.
  [[nodiscard]] const std::shared_ptr<Fd>& wakeup() const noexcept { return wakeup_; }

  EventLoop& loop;
  const std::shared_ptr<CardRegistry> cards;
  BufferPool buffers;
  unsigned paths = 0;  ///< How many have queue pairs, in all lanes.
  Registrar registrar{loop, wakeup_};

 private:
  /// Each further queue on a card is twice as large, up to here. Cards add an entry, and round up to a power of two.
  static constexpr unsigned first_queue = 4096, largest_queue = 64 * 1024;

  /// What the worker keeps for one card. Every worker watches a card's one event descriptor. Whichever reads an event
  /// tells the others.
  class CardWatch : Immovable {
   public:
    CardWatch(WorkerResources& resources, std::shared_ptr<Card> heard)
        : card(std::move(heard)),
          wakeup_(resources.wakeup_->get()),
          events_(duplicate(card->context()->async_fd)),
          watch_(resources.loop, events_.get(), Callback::to<&CardWatch::on_readable>(this)) {
      card->add_listener(wakeup_);
      on_readable();
    }
    ~CardWatch() { card->remove_listener(wakeup_); }

    const std::shared_ptr<Card> card;
    unsigned next_size = first_queue;
    std::optional<SharedReceives> receives;
    std::vector<PortDescription> ports;
    std::uint64_t described_at = 0;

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

  CardWatch& watch(const std::shared_ptr<Card>& card) {
    buffers.fit(*card);
    const auto found = std::ranges::find(card_watches_, card, &CardWatch::card);
    return *(found != card_watches_.end() ? *found
                                          : card_watches_.emplace_back(std::make_unique<CardWatch>(*this, card)));
  }

  void on_wakeup() {
    eventfd_t rings = 0;
    ::eventfd_read(wakeup_->get(), &rings);
    wakeup_watch_->await_readable();
    for (Listener& listener : listeners_) listener.on_wakeup();
  }

  std::shared_ptr<Fd> wakeup_;
  std::optional<Watch> wakeup_watch_;
  List<Listener> listeners_;
  std::vector<std::unique_ptr<CardWatch>> card_watches_;
  std::vector<std::unique_ptr<CompletionQueue>> queues_;
  std::vector<std::optional<Site>> gpu_sites_;
};

inline WorkerResources& resources_of(const Environment& environment) noexcept {
  return *static_cast<WorkerResources*>(environment.transport_state);
}

}  // namespace weft::detail::verbs

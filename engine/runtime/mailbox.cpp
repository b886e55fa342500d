// The mailbox's slow ways: a new producer, and overflow.
#include "engine/runtime/mailbox.hpp"

namespace weft::detail {

Mailbox::Producer& Mailbox::find_producer() {
  const std::uint32_t number = ThisThread::number();
  // Acquire: sees the page as `add_producer` cleared it. The entry itself is only ever this thread's.
  const Page* page = pages_[number / page_size].load(std::memory_order_acquire);
  Producer* producer = page != nullptr ? (*page)[number % page_size] : nullptr;
  if (producer == nullptr) producer = &add_producer(number);
  ThisThread::memo() = {this, producer};
  return *producer;
}

Mailbox::Producer& Mailbox::add_producer(std::uint32_t number) {
  const std::scoped_lock lock{growth_mutex_};
  auto& page = pages_[number / page_size];
  if (page == nullptr) page = new Page{};
  auto* producer = new Producer{number};
  (*page.load())[number % page_size] = producer;
  producer->next_ = first_;
  first_ = producer;
  return *producer;
}

void Mailbox::Producer::push_overflow(Task& task) {
  const std::scoped_lock lock{overflow_mutex_};
  overflow_.push_back(&task);
  // Release: whoever sees the flag, in `pop_all`, also sees all that went into the ring before.
  has_overflow_.store(true, std::memory_order_release);
}

std::vector<Task*> Mailbox::take_overflow(Producer& producer) {
  const std::scoped_lock lock{producer.overflow_mutex_};
  producer.has_overflow_.store(false, std::memory_order_relaxed);
  return std::exchange(producer.overflow_, {});
}

}  // namespace weft::detail

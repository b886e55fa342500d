// Polling completions, sleeping on them, and keeping the shared receive queue filled.
#include "transports/verbs/completion_queue.hpp"

#include <arpa/inet.h>
#include <fcntl.h>

#include "transports/verbs/queue_pair.hpp"

namespace weft::detail::verbs {
namespace {

constexpr int batch = 32;
/// 16 MiB of buffers, which a link of 400 Gb/s fills in a third of a millisecond.
constexpr int most_shared_receives = 1024;
constexpr std::uint64_t kind_bits = 3;

Owned<ibv_comp_channel> open_channel(ibv_context* device) {
  auto channel = own(ibv_create_comp_channel(device), device, "make a completion channel");
  if (::fcntl(channel->fd, F_SETFL, O_NONBLOCK) != 0) throw_device_error(device, "make a completion channel", errno);
  return channel;
}

}  // namespace

SharedReceives::SharedReceives(std::shared_ptr<Card> card, BufferPool& buffers)
    : card_(std::move(card)), buffers_(buffers) {
  const ibv_device_attr& limits = card_->limits();
  if (limits.max_srq == 0) return;
  const auto wanted = static_cast<unsigned>(std::min({most_shared_receives, limits.max_cqe / 4, limits.max_srq_wr}));
  ibv_srq_init_attr attributes{nullptr, {wanted, 1, 0}};
  queue_.reset(ibv_create_srq(card_->domain(), &attributes));
  if (queue_) capacity_ = wanted;
}

void SharedReceives::post(Buffer& buffer) {
  try {
    post_buffer(queue_.get(), ibv_post_srq_recv, *card_, buffer, RequestKind::shared_receive);
    ++posted_;
  } catch (const Exception&) {
    buffers_.give_back(buffer);
    throw;
  }
}

void SharedReceives::reserve(unsigned count) {
  while (posted_ < std::min(reserved_ + count, capacity_)) post(buffers_.take(*card_));
  reserved_ += count;
}

void SharedReceives::recycle(Buffer& buffer) { --posted_ >= reserved_ ? buffers_.give_back(buffer) : post(buffer); }

CompletionQueue::CompletionQueue(EventLoop& loop, std::shared_ptr<Card> card, BufferPool& buffers,
                                 SharedReceives& receives, unsigned size)
    : Poller(loop),
      card_(std::move(card)),
      buffers_(buffers),
      receives_(receives),
      channel_(open_channel(card_->context())),
      queue_(own(ibv_create_cq(card_->context(), static_cast<int>(size), nullptr, channel_.get(), 0), card_->context(),
                 "make a completion queue")),
      watch_(loop, channel_->fd, Callback::to<&CompletionQueue::on_event>(this)),
      size_(size),
      room_(size - receives.capacity()) {}

CompletionQueue::~CompletionQueue() { draining_.clear(); }

std::uint32_t CompletionQueue::add(QueuePair& pair, unsigned completions) {
  pairs_[pair.address().number] = &pair;
  if (pair.address().gate != 0) pairs_[pair.address().gate] = &pair;
  room_ -= completions;
  activate();
  return ++serial_ & 0x3fff'ffffU;
}

void CompletionQueue::remove(QueuePair& pair, unsigned completions) noexcept {
  pairs_.erase(pair.address().number);
  if (pair.address().gate != 0) pairs_.erase(pair.address().gate);
  room_ += completions;
}

void CompletionQueue::destroy_when_drained(std::unique_ptr<QueuePair>& pair) {
  pair->stop();
  pair->client_ = nullptr;
  draining_.push_back(std::move(pair));
  if (!sweep_.is_set()) loop().set(sweep_, std::chrono::milliseconds{1});
}

void CompletionQueue::sweep() {
  std::vector<std::unique_ptr<QueuePair>> done;
  for (auto& pair : draining_) {
    if (pair->is_drained()) done.push_back(std::move(pair));
  }
  std::erase(draining_, nullptr);
  drain();  // Destroying a pair discards its completions, and with them the receives that it took.
  if (!draining_.empty()) loop().set(sweep_, std::chrono::milliseconds{20});
}

void CompletionQueue::on(const ibv_wc& completion) {
  const auto found = pairs_.find(completion.qp_num);
  QueuePair* pair = found != pairs_.end() ? found->second : nullptr;
  const auto kind = static_cast<RequestKind>(completion.wr_id & kind_bits);
  if (kind == RequestKind::send || kind == RequestKind::gate_receive) {
    if (pair != nullptr) kind == RequestKind::send ? pair->on_send(completion) : pair->on_gate_receive(completion);
    return;
  }
  auto& buffer = *reinterpret_cast<Buffer*>(completion.wr_id & ~kind_bits);
  if (kind == RequestKind::own_receive) {
    if (pair == nullptr) return;
    pair->deliver(completion, buffer);
    pair->post_again(buffer);
  } else {
    if (pair != nullptr) pair->deliver(completion, buffer);
    const Result<void> posted = attempt([&] { receives_.recycle(buffer); });
    if (!posted && pair != nullptr) pair->fail({posted.message()});
  }
  // The credit goes back only after the receive that it stands for has been posted again.
  if (pair != nullptr && !pair->has_failed()) pair->on_credits(ntohl(completion.imm_data), completion.byte_len != 0);
}

bool CompletionQueue::poll() {
  std::array<ibv_wc, batch> completions;
  const int count = ibv_poll_cq(queue_.get(), batch, completions.data());
  for (int index = 0; index < count; ++index) on(completions[static_cast<std::size_t>(index)]);
  return count > 0;
}

void CompletionQueue::drain() {
  // Other peers may keep it filled, but what it holds now is at its front.
  for (unsigned rounds = size_ / batch + 1; rounds != 0 && poll(); --rounds) activate();
}

Poller::WakeUp CompletionQueue::arm() {
  if (card_->is_dead()) return WakeUp::certain;
  if (!std::exchange(is_notifying_, true)) ibv_req_notify_cq(queue_.get(), 0);
  watch_.await_readable();
  return WakeUp::racy;  // Only completions that come from now on wake it.
}

void CompletionQueue::on_event() {
  ibv_cq* queue = nullptr;
  void* ignored = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &ignored) == 0) ibv_ack_cq_events(queue, 1);
  is_notifying_ = false;
  activate();
}

}  // namespace weft::detail::verbs

// Posting, polling and sleeping on one port.
#include "transports/fabric/station.hpp"

#include <rdma/fi_errno.h>

#include "engine/runtime/spin_budget.hpp"

namespace weft::detail::fabric {

Station::Station(EventLoop& its_loop, const Device& device, RdmaMetrics& metrics)
    : Poller(its_loop),
      port_(std::make_shared<Port>(device)),
      bell_(its_loop, port_->bell(), Callback::to<&Station::on_bell>(this)) {
  bell_.await_readable();
  if (port_->wait_fd() >= 0) completions_.emplace(its_loop, port_->wait_fd(), Callback::to<&Station::on_wake_up>(this));
  // The provider keeps or holds off what finds no receive.
  const std::size_t receives = port_->is_card() ? 256 : MessageHead::window;
  while (buffers_.size() <= receives) add_slab(metrics);
  for (std::size_t count = 0; count < receives; ++count) {
    auto* request = new Request;
    unposted_receives_.push_back(*request);
    request->kind = Work::Kind::receive;
    request->buffer = pop_front(buffers_);
    request->local = {request->buffer->data, max_message};
    request->descriptor = request->buffer->descriptor;
  }
  activate();
}

Station::~Station() {
  port_->close();
  for (List<Request>* list : {&prepared_, &posted_, &failed_, &receives_, &unposted_receives_})
    list->clear_and_dispose(std::default_delete<Request>{});
}

void Station::add_slab(RdmaMetrics& metrics) {
  constexpr std::size_t stride = round_up(max_message, cache_line);
  slabs_.reserve(slabs_.size() + 1);
  auto slab = std::make_unique<Slab>();
  slab->memory = Mapping::anonymous(slab->buffers.size() * stride);
  std::byte* data = slab->memory.data();
  void* descriptor = nullptr;
  if (port_->needs_descriptors() && !port_->is_closed())
    descriptor = port_->describe(slab.get(), {data, slab->memory.size()}, true, metrics).value();
  for (MessageBuffer& buffer : slab->buffers) {
    buffer.data = std::exchange(data, data + stride);
    buffer.descriptor = descriptor;
    buffers_.push_back(buffer);
  }
  slabs_.push_back(std::move(slab));
}

// Clients.

std::uint64_t Station::join(StationClient& client) {
  clients_.erase(std::exchange(client.token_, random_value<std::uint64_t>()));
  clients_[client.token_] = &client;
  return client.token_;
}

void Station::leave(StationClient& client) noexcept {
  clients_.erase(std::exchange(client.token_, 0));
  cancel_backlog(client);
  for (List<Request>* list : {&posted_, &failed_}) {
    for (Request& request : *list) {
      if (request.client == &client) request.client = nullptr;
    }
  }
}

// Requests.

Request& Station::prepare(StationClient& client, Work::Kind kind, bool wants_buffer, RdmaMetrics& metrics) {
  if (wants_buffer && buffers_.empty()) add_slab(metrics);
  auto* request = new Request;
  prepared_.push_back(*request);
  request->kind = kind;
  request->client = &client;
  if (wants_buffer) {
    request->buffer = pop_front(buffers_);
    request->local.iov_base = request->buffer->data;
    request->descriptor = request->buffer->descriptor;
  }
  return *request;
}

void Station::recycle(Request& request) noexcept {
  if (request.has_registration) port_->forget(&request);
  // The buffer that came back last is taken first, so that the same few stay hot in the cache.
  if (request.buffer != nullptr) buffers_.push_front(*request.buffer);
  delete &request;
}

void Station::post(Request& request) {
  has_worked_ = true;
  activate();
  StationClient& client = *request.client;
  if (client.backlog_.empty() && try_post(request)) return;
  request.unlink();
  client.backlog_.push_back(request);
  if (!client.is_linked()) blocked_.push_back(client);
}

/// False if the provider has no room for it.
bool Station::try_post(Request& request) {
  const int error = port_->post(request);
  const bool is_receive = request.kind == Work::Kind::receive;
  if (error != 0 && error != FI_EAGAIN && is_receive) port_->close();
  if (error == FI_EAGAIN || (error != 0 && is_receive)) return false;
  request.error = error;
  request.unlink();
  (is_receive ? receives_ : error == 0 ? posted_ : failed_).push_back(request);
  return true;
}

void Station::cancel_backlog(StationClient& client) noexcept {
  client.unlink();
  for (Request& request : client.backlog_) request.error = FI_ECANCELED;
  failed_.splice(failed_.end(), client.backlog_);
  activate();
}

bool Station::retry_backlogs() {
  bool has_posted = false;
  for (auto at = blocked_.begin(); at != blocked_.end();) {
    StationClient& client = *at++;
    while (!client.backlog_.empty() && try_post(client.backlog_.front())) has_posted = true;
    if (client.backlog_.empty()) client.unlink();
  }
  return has_posted;
}

void Station::finish(Request& request, std::size_t size) {
  request.unlink();
  if (request.kind != Work::Kind::receive) {
    prepared_.push_back(request);
    // Its registration ends before the buffer goes back to its owner.
    if (std::exchange(request.has_registration, false)) port_->forget(&request);
    if (request.client != nullptr) request.client->on_done(request);
    return recycle(request);
  }
  unposted_receives_.push_back(request);
  Bytes message{request.buffer->data, request.error == 0 ? std::min(size, max_message) : 0};
  if (MessageHead head; take_front(message, head)) {
    if (const auto found = clients_.find(head.token); found != clients_.end()) found->second->on_message(head, message);
  }
}

bool Station::poll() {
  // Posting receives again has waited until now, so that answers could leave first.
  while (!unposted_receives_.empty() && try_post(unposted_receives_.front())) {
  }
  std::array<Completion, 32> completions;
  const std::size_t count = port_->poll(completions);
  if (has_wake_ups() && !port_->is_card()) loop().note_slow_poll();  // It asks the kernel.
  const bool has_posted = !blocked_.empty() && retry_backlogs();
  if (count == 0 && failed_.empty()) return has_posted;
  has_worked_ = true;
  const std::shared_ptr<Station> self = shared_from_this();  // Its last client may leave.
  for (const auto& [work, size, error] : std::span{completions}.first(count)) {
    auto& request = static_cast<Request&>(*work);
    request.error = error;
    finish(request, size);
  }
  while (!failed_.empty()) finish(failed_.front(), 0);
  return true;
}

void Station::drain() {
  const std::shared_ptr<Station> self = shared_from_this();
  // One call may only move bytes inside the provider. Other peers may keep the queue filled.
  for (unsigned rounds = 0, quiet = 0; rounds < 256 && quiet < 3; ++rounds) quiet = poll() ? 0 : quiet + 1;
  activate();
}

void Station::on_bell() {
  const std::shared_ptr<Station> self = shared_from_this();
  while (!clients_.empty()) clients_.begin()->second->on_port_closed();
}

/// No descriptor tells of room for a request, or that a provider's own timer is due, and some providers have none.
Poller::WakeUp Station::arm() {
  using namespace std::chrono_literals;
  if (port_->is_closed()) return WakeUp::certain;
  const Clock::time_point now = Clock::now();
  if (std::exchange(has_worked_, false)) idle_since_ = now;
  if (now - checked_at_ > 100ms) {
    checked_at_ = now;
    port_->check_health();
  }
  const Clock::duration idle = now - idle_since_;
  const bool is_blind = !completions_ || !blocked_.empty() || !unposted_receives_.empty();
  const bool stays_awake =
      is_blind && (!loop().is_about_to_sleep() || (idle < 5ms && SpinBudget::of_process().allows_spinning(now)));
  if (stays_awake || (completions_ && !port_->may_sleep())) {
    activate();
    return WakeUp::certain;
  }
  if (completions_) completions_->await_readable();
  if (is_blind) {
    loop().set(timer_, now + std::clamp<Clock::duration>(idle / 100, 50us, 900us));
  } else if (idle < 1s || !posted_.empty()) {
    if (!timer_.is_set()) loop().set(timer_, now + std::clamp<Clock::duration>(idle / 10, 2ms, 100ms));
  }
  return WakeUp::certain;
}

}  // namespace weft::detail::fabric

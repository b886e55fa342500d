// Posting, polling and sleeping on one port.
#include "transports/fabric/station.hpp"

#include <rdma/fi_errno.h>
#include <sys/eventfd.h>

#include "engine/runtime/spin_budget.hpp"

namespace weft::detail::fabric {
namespace {

/// Requests that make no progress for this long are no reason to keep a port open that has to close.
constexpr std::chrono::milliseconds longest_drain{100};
/// Joining more saves nothing worth the wait for the last of them.
constexpr std::size_t most_joined_bytes = 512 * kib;

bool is_transfer(const Request& request) noexcept {
  return request.kind == Work::Kind::write || request.kind == Work::Kind::read;
}

}  // namespace

Stations::~Stations() {
  on_cards_.clear();
  threads_.reset();
  // A port that is stuck has no buffer of the program's by now, so it may be left to its thread.
  const Clock::time_point limit = time_after(std::chrono::seconds{1});
  while (ports_.use_count() > 1 && forks_ == forks_so_far && Clock::now() < limit)
    std::this_thread::sleep_for(std::chrono::microseconds{100});
}

std::shared_ptr<Station> Stations::open(EventLoop& loop, const Device& device, RdmaMetrics& metrics) {
  const auto found = on_cards_.find(device.name);
  if (found != on_cards_.end() && !found->second->port().is_closed()) return found->second;
  on_cards_.erase(device.name);
  auto station =
      std::make_shared<Station>(loop, device, *threads_, drives_cards(device.provider) ? ports_ : nullptr, metrics);
  if (station->port().is_card()) on_cards_[device.name] = station;
  return station;
}

Site Stations::site_of_gpu(std::uint8_t device) {
  if (const auto known = gpu_sites_.find(device); known != gpu_sites_.end()) return known->second;
  return gpu_sites_[device] = detail::site_of_gpu(Gpus::get()->pci_address(device));
}

Station::Station(EventLoop& its_loop, const Device& device, TaskThreads& threads, std::shared_ptr<void> kept,
                 RdmaMetrics& metrics)
    : Poller(its_loop),
      port_(std::make_shared<Port>(device, threads, stock_)),
      bell_(its_loop, port_->bell(), Callback::to<&Station::on_bell>(this)) {
  stock_->kept = std::move(kept);
  bell_.await_readable();
  if (port_->wait_fd() >= 0) completions_.emplace(its_loop, port_->wait_fd(), Callback::to<&Station::on_wake_up>(this));
  // The provider keeps or holds off what finds no receive.
  add_receives(port_->is_card() ? 256 : MessageHead::window, metrics);
  pieces_ = pop_front(buffers_);
  activate();
}

Station::~Station() {
  port_->close();
  for (List<Request>* list : {&prepared_, &posted_, &failed_, &receives_, &unposted_receives_})
    stock_->requests.splice(stock_->requests.end(), *list);
}

/// It leaves a buffer over.
void Station::add_receives(std::size_t count, RdmaMetrics& metrics) {
  while (buffers_.size() <= count) add_slab(metrics);
  for (; count != 0; --count) {
    auto* request = new Request;
    unposted_receives_.push_back(*request);
    request->kind = Work::Kind::receive;
    request->buffer = pop_front(buffers_);
    request->local = {request->buffer->data, max_message};
    request->descriptor = request->buffer->descriptor;
  }
}

void Station::add_slab(RdmaMetrics& metrics) {
  constexpr std::size_t stride = round_up(max_message, cache_line);
  stock_->slabs.reserve(stock_->slabs.size() + 1);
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
  stock_->slabs.push_back(std::move(slab));
}

// Clients.

fi_addr_t Station::add_peer(const RawAddress& peer) {
  if (neighbours_) neighbours_->meet(port_->address(), peer);
  return port_->add_peer(peer);
}

/// All peers' marks share a card's queue.
std::uint16_t Station::mark_credit() const noexcept {
  if (!port_->carries_marks()) return 0;
  return !port_->is_card() ? 1024 : clients_.size() <= 8 ? 256 : 32;
}

std::uint64_t Station::join(StationClient& client) {
  const auto name_of = [](std::uint64_t token) { return static_cast<std::uint32_t>(token & Mark::client_mask); };
  std::uint64_t token = 0;
  while (name_of(token) == 0 || clients_.contains(name_of(token))) token = random_value<std::uint64_t>();
  members_.insert(&client);
  clients_[name_of(token)] = &client;
  clients_.erase(name_of(std::exchange(client.token_, token)));
  return token;
}

void Station::detach(StationClient& client) noexcept {
  clients_.erase(static_cast<std::uint32_t>(std::exchange(client.token_, 0) & Mark::client_mask));
  client.unlink();
  for (Request& request : client.backlog_) request.error = FI_ECANCELED;
  failed_.splice(failed_.end(), client.backlog_);
  activate();
}

void Station::leave(StationClient& client) noexcept {
  members_.erase(&client);
  for (List<Request>* list : {&posted_, &failed_}) {
    for (Request& request : *list) {
      if (request.client == &client) request.client = nullptr;
    }
  }
}

// Closing.

void Station::give_up_on(const StationClient& client) {
  if (port_->is_closed()) return;
  for (Request& request : posted_) request.is_given_up |= request.client == &client && is_transfer(request);
  if (!draining_.is_set()) loop().set(draining_, longest_drain);
  close_if_drained();
  activate();
}

void Station::close_if_drained() {
  if (std::ranges::none_of(posted_, &Request::is_given_up)) return draining_.cancel();
  if (std::ranges::none_of(posted_, [](const Request& each) { return is_transfer(each) && !each.is_given_up; }))
    port_->close();
}

void Station::on_drain_overdue() {
  port_->close();
  activate();
}

/// The poll of a port that has closed.
bool Station::wind_up() {
  const std::shared_ptr<Station> self = shared_from_this();  // Its last client may leave.
  draining_.cancel();
  const bool has_clients = !clients_.empty();
  while (!clients_.empty()) clients_.begin()->second->on_port_closed();
  const bool ends_now = !is_finished_ && port_->is_quiet();
  if (ends_now) {
    for (Request& request : posted_) request.error = FI_ESHUTDOWN;
    failed_.splice(failed_.end(), posted_);
  }
  const bool has_failed = !failed_.empty();
  while (!failed_.empty()) finish(failed_.front(), 0);
  is_finished_ |= ends_now;
  if (ends_now) tell_news();
  return has_clients || has_failed || ends_now;
}

void Station::tell_news() {
  for (StationClient* client : std::vector(members_.begin(), members_.end())) client->on_news();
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

void Station::queue(Request& request) {
  has_worked_ = true;
  activate();
  StationClient& client = *request.client;
  request.unlink();
  client.backlog_.push_back(request);
  if (!client.is_linked()) blocked_.push_back(client);
}

void Station::flush(StationClient& client) {
  while (!client.backlog_.empty() && try_post(client.backlog_)) {
  }
  if (client.backlog_.empty()) client.unlink();
}

bool Station::inject(StationClient& client, Bytes message, fi_addr_t peer) {
  if (!client.backlog_.empty()) flush(client);
  if (!client.backlog_.empty() || !port_->inject(message, peer)) return false;
  has_worked_ = true;
  activate();
  return true;
}

/// Posts the first of them, and those that can join it. False if the provider has no room.
bool Station::try_post(List<Request>& waiting) {
  Request& first = waiting.front();
  std::array<Work*, Mark::max_pieces> joined{&first};
  std::size_t count = 1;
  if (is_transfer(first)) {
    if (draining_.is_set()) return false;
    std::size_t bytes = first.local.iov_len;
    for (auto next = std::next(waiting.begin()); next != waiting.end() && count < port_->most_joined(); ++next) {
      bytes += next->local.iov_len;
      if (next->kind != first.kind || next->mark != first.mark || bytes > most_joined_bytes) break;
      joined[count++] = &*next;
    }
  }
  const int error = port_->post(std::span{joined}.first(count));
  const bool is_receive = first.kind == Work::Kind::receive;
  if (error != 0 && error != FI_EAGAIN && is_receive) port_->close();
  if (error == FI_EAGAIN || (error != 0 && is_receive)) return false;
  for (std::size_t index = 0; index < count; ++index) {
    Request& request = *pop_front(waiting);
    request.error = error;
    request.joined = index + 1 < count ? &waiting.front() : nullptr;
    (is_receive ? receives_ : error == 0 ? posted_ : failed_).push_back(request);
  }
  return true;
}

bool Station::retry_backlogs() {
  bool has_posted = false;
  for (auto at = blocked_.begin(); at != blocked_.end();) {
    StationClient& client = *at++;
    const Request* first = &client.backlog_.front();
    flush(client);
    has_posted |= client.backlog_.empty() || &client.backlog_.front() != first;
  }
  return has_posted;
}

void Station::finish(Request& request, std::size_t size) {
  request.unlink();
  if (request.kind == Work::Kind::receive) return on_received(request, request.error == 0 ? size : 0);
  prepared_.push_back(request);
  // Its registration ends before the buffer goes back to its owner.
  if (std::exchange(request.has_registration, false)) port_->forget(&request);
  if (draining_.is_set() && is_transfer(request)) loop().set(draining_, longest_drain);
  if (request.client != nullptr) request.client->on_done(request);
  recycle(request);
}

void Station::on_received(Request& request, std::size_t size) {
  unposted_receives_.push_back(request);
  Bytes packet{request.buffer->data, std::min(size, max_message)};
  MessageHead head;
  if (!take_front(packet, head)) return;
  const auto found = clients_.find(static_cast<std::uint32_t>(head.token & Mark::client_mask));
  if (found == clients_.end() || found->second->token_ != head.token) return;
  if (head.bytes_before != 0 || head.bytes_after != 0) {
    // The first piece stays where it is, and the others are added to it.
    if (head.bytes_before == 0) {
      std::swap(pieces_, request.buffer);
      request.local.iov_base = request.buffer->data;
      request.descriptor = request.buffer->descriptor;
    } else if (head.bytes_before == pieces_size_ && pieces_size_ + packet.size() <= failover::max_packet) {
      put_bytes(pieces_->data + sizeof head + pieces_size_, packet);
    } else {
      return;
    }
    pieces_size_ = head.bytes_before + packet.size();
    if (head.bytes_after != 0) return;
    packet = {pieces_->data + sizeof head, std::exchange(pieces_size_, 0)};
  }
  found->second->on_message(head, packet);
}

bool Station::poll() {
  if (port_->is_closed()) [[unlikely]]
    return wind_up();
  // Posting receives again has waited until now, so that answers could leave first.
  while (!unposted_receives_.empty() && try_post(unposted_receives_)) {
  }
  std::array<Completion, 32> completions;
  const std::size_t count = port_->poll(completions);
  if (has_wake_ups() && !port_->is_card()) loop().note_slow_poll();  // It asks the kernel.
  const bool has_posted = !blocked_.empty() && retry_backlogs();
  if (count == 0 && failed_.empty()) return has_posted;
  has_worked_ = true;
  if (completions_) completions_->note_polled();
  for (const auto& [work, size, error] : std::span{completions}.first(count)) {
    if (work == nullptr) {
      const Mark mark = Mark::from(static_cast<std::uint32_t>(size));
      if (const auto found = clients_.find(mark.client); found != clients_.end()) found->second->on_mark(mark);
    }
    for (auto* request = static_cast<Request*>(work); request != nullptr;) {
      request->error = error;
      Request* next = request->joined;
      finish(*std::exchange(request, next), size);
    }
  }
  while (!failed_.empty()) finish(failed_.front(), 0);
  if (draining_.is_set()) close_if_drained();
  return true;
}

void Station::drain() {
  const std::shared_ptr<Station> self = shared_from_this();
  // One call may only move bytes inside the provider. Other peers may keep the queue filled.
  for (unsigned rounds = 0, quiet = 0; rounds < 256 && quiet < 3; ++rounds) quiet = poll() ? 0 : quiet + 1;
  activate();
}

void Station::on_bell() {
  eventfd_t rings = 0;
  ::eventfd_read(port_->bell(), &rings);
  bell_.await_readable();
  activate();
  if (!port_->is_closed()) tell_news();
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

// Setting the lanes up without a handshake, and speaking their formats.
#include "wire/mock_peer.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "actors/worker/peer.hpp"
#include "support/made_up_connection.hpp"
#include "transports/local/link_negotiation.hpp"
#include "transports/local/unix_socket.hpp"
#include "transports/shm/copier.hpp"
#include "transports/shm/shm_lane.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::test {

using namespace detail;

namespace {

/// Drives the worker until `is_done`. Only a hang takes as long as the limit.
void drive_until(const Worker& worker, const std::function<bool()>& is_done) {
  for (const Clock::time_point limit = time_after(std::chrono::seconds{30}); !is_done(); worker.progress()) {
    if (Clock::now() > limit) throw std::runtime_error{"the mock peer has waited for the worker in vain"};
  }
}

/// Takes the first that begins with `kind`, and drops those before it.
Wire await_first(const Worker& worker, MockPeer& mock, std::deque<Wire>& queue, std::byte kind) {
  drive_until(worker, [&] {
    mock.listen();
    while (!queue.empty() && queue.front().front() != kind) queue.pop_front();
    return !queue.empty();
  });
  Wire first = std::move(queue.front());
  queue.pop_front();
  return first;
}

std::size_t size_after(const tcp::Record& head) {
  using Type = tcp::Record::Type;
  const std::size_t request = sizeof(Handle) + head.extents * sizeof(Extent);
  return head.type == Type::read ? request : head.size + (head.type == Type::write ? request : 0);
}

}  // namespace

void MockPeer::join(const Context& own, const std::function<void(Lanes&, const Environment&)>& add_lanes) {
  Connection connection = made_up_connection(name, own);
  connection.may_use_gpus = true;  // Any peer can say so.
  core_of(worker_).call([&] { add_lanes(connection.lanes, core_of(worker_).environment()); });
  endpoint = attach(worker_, std::move(connection));
}

Wire MockPeer::await(FrameKind kind) { return await_first(worker_, *this, frames, static_cast<std::byte>(kind)); }

bool MockPeer::is_cut_off() const { return detail::Peer::of(endpoint)->has_ended(); }

TcpMock::TcpMock(const Worker& worker, const Context& own) : MockPeer(worker) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0)
    throw_system_error("make a pair of sockets");
  socket_ = Fd{ends[0]};
  tcp::LaneSetup setup;
  setup.message_socket = Fd{ends[1]};
  join(own, [&](Lanes& lanes, const Environment& environment) {
    lanes.push_back(tcp::make_lane(environment, std::move(setup)));
  });
}

void TcpMock::send(detail::Bytes frame) {
  Wire record = wire(tcp::Record{.size = static_cast<std::uint32_t>(frame.size()), .number = sent_++});
  record.insert(record.end(), frame.begin(), frame.end());
  send_to_lane(record);
}

void TcpMock::send_to_lane(detail::Bytes bytes) {
  drive_until(worker_, [&] {
    const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0) return errno != EAGAIN || is_cut_off();
    bytes = bytes.subspan(static_cast<std::size_t>(count));
    return bytes.empty();
  });
}

void TcpMock::listen() {
  const Block buffer{64 * kib};
  for (ssize_t count = 0; (count = ::recv(socket_.get(), buffer.data(), buffer.size(), 0)) > 0;)
    unparsed_.insert(unparsed_.end(), buffer.data(), buffer.data() + count);
  const std::byte* start = unparsed_.data();
  detail::Bytes rest = unparsed_;
  for (tcp::Record head; take_front(rest, head) && size_after(head) <= rest.size(); start = rest.data()) {
    rest = rest.subspan(size_after(head));
    if (head.type == tcp::Record::Type::frame) {
      ++frames_heard;
      frames.emplace_back(start + sizeof head, rest.data());
    } else {
      records.emplace_back(start, rest.data());
    }
  }
  unparsed_.erase(unparsed_.begin(), unparsed_.begin() + (start - unparsed_.data()));
}

Wire TcpMock::await_record(tcp::Record::Type type) {
  return await_first(worker_, *this, records, static_cast<std::byte>(type));
}

ShmMock::ShmMock(const Worker& worker, const Context& own, Gpus gpus) : MockPeer(worker) {
  const local::LinkParameters parameters{concat("weft-mock-", random_value<std::uint64_t>()), "",
                                         random_value<ContextId>(), sizeof(shm::Layout)};
  local::UnixListener listener{parameters};
  link = std::make_shared<shm::RingLink>(local::PeerLink::connect(parameters, *Internals::core(own)->domain));
  const auto accepted = std::make_shared<shm::RingLink>(listener.accept(core_of(worker).domain));
  link->complete(parameters);
  join(own, [&](Lanes& lanes, const Environment& environment) {
    lanes.push_back(shm::make_lane(environment, accepted, {true, true}));
    if (gpus == Gpus::shared) lanes.push_back(connect_gpus(environment, own));
  });
  writer_.emplace(link->outgoing());
  reader_.emplace(link->incoming());
}

std::unique_ptr<Lane> ShmMock::connect_gpus(const Environment& environment, const Context& own) {
  const auto is_ipc = [](const WorkerTransport& each) { return each.transport->traits.name == "cuda_ipc"; };
  const auto negotiation = std::ranges::find_if(environment.transports, is_ipc)->transport->negotiate(environment, {});
  // The rings are larger than what cuda_ipc shares.
  const auto parameters = negotiation->offer().as<local::LinkOffer>().parameters("", sizeof(shm::Layout));
  gpu_link = std::make_shared<local::PeerLink>(local::PeerLink::connect(parameters, *Internals::core(own)->domain));
  negotiation->confirm({});
  gpu_link->complete(parameters);
  return negotiation->make_lane(nullptr);
}

void ShmMock::write(detail::Bytes frame, std::uint32_t flags) {
  drive_until(worker_, [&] {
    std::byte* room = writer_->reserve(frame.size());
    if (room == nullptr) return is_cut_off();
    put_bytes(room, frame);
    writer_->commit(flags);
    return true;
  });
  wake_worker();
}

void ShmMock::send_to_lane(detail::Bytes bytes) {
  shm::CopyRequest request{};
  if (detail::Bytes head = bytes; take_front(head, request) && request.index < shm::max_remote_copies) {
    link->mine().remote_copies[request.index].state =
        shm::CopyState{.phase = shm::CopyState::posted, .ticket = request.ticket}.pack();
  }
  write(bytes, shm::Slot::for_the_lane);
}

void ShmMock::listen() {
  if (!reader_->peek()) return;
  while (reader_->peek()) {
    const shm::RingReader::Frame frame = reader_->take();
    if (!frame.is_for_the_lane && !frame.bytes.empty()) frames.emplace_back(frame.bytes.begin(), frame.bytes.end());
  }
  reader_->publish();
  wake_worker();
}

void ShmMock::send_letter(const local::PeerLink& over, detail::Bytes letter, int descriptor) {
  drive_until(worker_, [&] {
    return local::send_message(over.socket(), letter, {&descriptor, descriptor < 0 ? 0U : 1U}) || errno != EAGAIN ||
           is_cut_off();
  });
}

void ShmMock::wake_worker() {
  if (link->theirs().armed.exchange(0) != 0) local::send_message(link->socket(), bytes_of(shm::ControlMessage{}));
}

}  // namespace weft::test

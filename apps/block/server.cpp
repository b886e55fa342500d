// The block server: a coroutine for each client and one for each request, all on the worker's thread.
// Each client has buffers of its own, so one that stalls holds up nobody else, and on shm can map nobody else's data.
#include <iostream>
#include <map>
#include <stdexcept>

#include "block/block.hpp"
#include "block/disk.hpp"
#include "common/stop.hpp"

namespace weft::apps::block {
namespace {

/// It goes when the connection has ended and the last request is done.
struct Session {
  Endpoint peer;
  RemoteRegion memory;
  Region buffers;
  std::uint64_t request_size = 0;
  std::vector<std::size_t> free_buffers;  // Their offsets.
  std::uint64_t unanswered = 0;
};

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument{otherwise};
}

bool fits(std::uint64_t offset, std::uint64_t size, std::uint64_t room) {
  return size <= room && offset <= room - size;
}

/// A peer that does not take part in the close is cut off.
void dismiss(const Endpoint& peer) { peer.close().timeout(std::chrono::seconds{1}); }

class Server {
 public:
  explicit Server(const ServeFlags& flags)
      : patience_(flags.patience_s), disk_(worker_, open_disk_file(flags.file, flags.size), flags.threads) {}

  void run(const std::string& address) {
    const Listener listener = worker_.listen(address);
    worker_.on_active_message(request_message, [this](const ActiveMessage& message) { on_request(message); });
    Future<> accepting = worker_.run([&] { return accept_all(listener); });
    std::cout << "Serving " << disk_.size() << " bytes on " << listener.address() << '\n' << std::flush;
    while (!stop_requested() && !accepting.wait_for(stop_check_interval)) continue;

    accepting.cancel();
    const Result<void> accepted = accepting.result();
    disk_.stop();
    {
      const Worker ending = std::move(worker_);
    }  // Ends every coroutine, while what they use is still here.
    if (!stop_requested()) accepted.value();
    std::cout << reads_ << " reads, " << writes_ << " writes in " << disk_.syncs() << " syncs, " << failures_
              << " refused or failed\n";
  }

 private:
  Future<> accept_all(const Listener& listener) {
    for (;;) {
      const Endpoint peer = co_await listener.accept();
      attend(peer).then([peer](const Result<void>& /*outcome*/) { peer.close(); });
    }
  }

  Future<> attend(Endpoint peer) {
    std::array<std::byte, sizeof(Hello) + Key::max_size> hello{};
    const Message got = co_await peer.receive(hello_tag, hello).timeout(patience_);
    const auto session = attempt([&] { return open_session(peer, std::span{hello}.first(got.size)); });
    const std::uint64_t number = session ? ++last_session_ : 0;
    if (session) sessions_[number] = *session;

    const std::string welcome = joined(Welcome{number, disk_.size()}, session.message());
    const Result<void> sent = co_await peer.send(welcome_tag, welcome).timeout(patience_).as_result();
    if (sent && session) std::ignore = co_await peer.closed().as_result();
    sessions_.erase(number);
  }

  [[nodiscard]] std::shared_ptr<Session> open_session(const Endpoint& peer, std::span<const std::byte> bytes) const {
    const Hello hello = leading<Hello>(bytes).value_or(Hello{});
    require(hello.depth >= 1 && hello.depth <= max_depth, "a client may have 1 to 256 requests in flight");
    require(hello.request_size >= 1 && hello.request_size <= max_bytes_in_flight / hello.depth,
            "a client may have 1 byte to 64 MiB in flight");
    auto session = std::make_shared<Session>();
    session->peer = peer;
    session->memory = context_.import_key(bytes.subspan(sizeof hello));
    session->buffers = context_.allocate(hello.depth * hello.request_size, Access::none);
    session->request_size = hello.request_size;
    for (std::size_t index = 0; index < hello.depth; ++index)
      session->free_buffers.push_back(index * hello.request_size);
    return session;
  }

  void on_request(const ActiveMessage& message) {
    const auto request = leading<Request>(message.header);
    const auto found = sessions_.find(request ? request->session : 0);
    // Nothing can be answered to a stranger, and nothing is kept for a client that takes no replies.
    if (found == sessions_.end() || found->second->peer != message.source ||
        found->second->unanswered > 2 * max_depth) {
      ++failures_;
      return dismiss(message.source);
    }
    answer(found->second, *request, message.payload);
  }

  Future<> answer(std::shared_ptr<Session> session, Request request, std::span<const std::byte> payload) {
    ++session->unanswered;
    const Result<void> outcome = co_await carry_out(*session, request.operation, payload).as_result();
    ++(!outcome ? failures_ : request.operation == Operation::write ? writes_ : reads_);

    const Reply reply{request.id};
    Future<> sending = session->peer.send_active(reply_message, {&reply, sizeof reply}, outcome.message());
    const Result<void> sent = co_await sending.timeout(patience_).as_result();
    if (!sent || outcome.error() == Errc::timed_out) dismiss(session->peer);
    --session->unanswered;
  }

  /// `payload` is valid only until the first wait.
  Future<> carry_out(Session& session, Operation operation, std::span<const std::byte> payload) {
    require(operation == Operation::read || operation == Operation::write, "the operation is neither read nor write");
    require(!payload.empty() && payload.size() % sizeof(Extent) == 0 && payload.size() <= max_extents * sizeof(Extent),
            "a request has 1 to 256 extents");
    std::vector<Extent> extents(payload.size() / sizeof(Extent));
    std::memcpy(extents.data(), payload.data(), payload.size());

    require(!session.free_buffers.empty(), "more requests are in flight than the client announced");
    const std::size_t buffer = session.free_buffers.back();
    std::vector<Element> list;
    std::uint64_t used = 0;
    for (const Extent& extent : extents) {
      require(extent.size > 0, "an extent is empty");
      require(fits(extent.disk_offset, extent.size, disk_.size()), "an extent reaches past the end of the disk");
      require(fits(extent.memory_offset, extent.size, session.memory.size()),
              "an extent is not in the client's memory");
      require(fits(used, extent.size, session.request_size), "the request is larger than the client announced");
      list.emplace_back(session.buffers.slice(buffer + used, extent.size),
                        session.memory.slice(extent.memory_offset, extent.size));
      used += extent.size;
    }

    session.free_buffers.pop_back();
    Disk::Job job{disk_, operation, extents, session.buffers.data() + buffer};
    const Result<void> outcome = co_await transfer(session.peer, list, job).as_result();
    session.free_buffers.push_back(buffer);
    outcome.value();
  }

  Future<> transfer(const Endpoint& peer, const std::vector<Element>& list, Disk::Job& job) const {
    if (job.operation == Operation::write) {
      co_await peer.read(list).timeout(patience_);
      co_await job;
    } else {
      co_await job;
      const Signal none;
      co_await peer.put(list, none, Completion::visible_at_target).timeout(patience_);  // The reply must not overtake.
    }
  }

  std::chrono::duration<double> patience_;
  std::map<std::uint64_t, std::shared_ptr<Session>> sessions_;
  std::uint64_t last_session_ = 0;
  std::uint64_t reads_ = 0;
  std::uint64_t writes_ = 0;
  std::uint64_t failures_ = 0;
  Context context_{Settings{{"max_allocated_message", "64 KiB"}}};  // No request is larger.
  Worker worker_{context_};
  Disk disk_;
};

}  // namespace

void serve(const ServeFlags& flags) {
  catch_stop_signals();
  Server{flags}.run(flags.listen);
}

}  // namespace weft::apps::block

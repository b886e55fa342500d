// The worker is inline, so replies are handled, and the server's lists served, while the caller waits.
#include "block/client.hpp"

#include <stdexcept>

#include "common/file.hpp"

namespace weft::apps::block {

Client::Client(const Context& context, const std::string& address, std::uint64_t depth, std::uint64_t request_size)
    : memory_(context.allocate(depth * request_size)),
      worker_(context, Mode::inline_progress),
      server_(worker_.connect(address).get()),
      closed_(server_.closed()) {
  worker_.on_active_message(reply_message, [this](const ActiveMessage& message) {
    if (const auto reply = leading<Reply>(message.header)) {
      answers_.push_back({reply->id, printable(as_text(message.payload))});
    }
  });
  const Key key = memory_.key();
  server_.send(hello_tag, joined(Hello{depth, request_size}, as_text(key))).get();

  const auto answer = worker_.receive(Match{welcome_tag}.from(server_)).timeout(std::chrono::seconds{30}).result();
  const auto welcome = answer ? leading<Welcome>(answer->bytes) : std::nullopt;
  if (!welcome) throw std::runtime_error{address + " does not answer as a block server. " + answer.message()};
  if (welcome->session == 0) {
    throw std::runtime_error{address + " says: " + printable(as_text(answer->bytes.subspan(sizeof(Welcome))))};
  }
  welcome_ = *welcome;
}

void Client::submit(std::uint64_t id, Operation operation, std::span<const Extent> extents) const {
  const Request request{welcome_.session, id, operation};
  server_.send_active(request_message, {&request, sizeof request}, extents).get();
}

std::optional<Client::Answer> Client::next(std::chrono::nanoseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (answers_.empty()) {
    if (closed_.ready()) {
      if (closed_.valid()) closed_.get();
      throw std::runtime_error{"the server has closed the connection"};
    }
    const auto left = deadline - std::chrono::steady_clock::now();
    if (left.count() <= 0) return std::nullopt;
    worker_.progress(left);
  }
  Answer answer = std::move(answers_.front());
  answers_.pop_front();
  return answer;
}

}  // namespace weft::apps::block

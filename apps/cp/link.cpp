// A side that fails says why and closes. That ends whatever the other waits for, which then looks for the reason.
#include "cp/link.hpp"

#include <cstring>
#include <iostream>
#include <stdexcept>

#include "common/conversation.hpp"
#include "common/file.hpp"
#include "cp/crc32c.hpp"

namespace weft::apps::cp {
namespace {

constexpr std::chrono::seconds parting_time{3};
constexpr std::chrono::seconds unremarked_wait{2};

}  // namespace

Letter& Letter::add(std::uint64_t number) {
  bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  return *this;
}

Letter& Letter::add(std::string_view text) {
  add(text.size()).bytes_.append(text);
  return *this;
}

std::string_view Letter::take(std::uint64_t size) {
  if (size > bytes_.size() - taken_) throw std::runtime_error{"the peer's message is cut short"};
  return std::string_view{bytes_}.substr(std::exchange(taken_, taken_ + size), size);
}

std::uint64_t Letter::take_number() {
  std::uint64_t number = 0;
  std::memcpy(&number, take(sizeof number).data(), sizeof number);
  return number;
}

std::string Letter::take_text() { return std::string{take(take_number())}; }

std::shared_ptr<const std::string> Letter::seal() {
  add(crc32c(std::as_bytes(std::span{bytes_})));
  return std::make_shared<const std::string>(std::move(bytes_));
}

void Link::await_true(const std::function<bool()>& has_finished) const {
  std::optional<Future<>> question;
  auto since = std::chrono::steady_clock::now();
  for (throw_if_stop_requested(); !has_finished(); throw_if_stop_requested()) {
    if (!patience || std::chrono::steady_clock::now() - since < *patience / 2) continue;
    if (question && !question->ready()) throw std::runtime_error{"the client has stopped answering, and is dropped"};
    // The peer's worker confirms a note, whatever its program is busy with.
    question = peer.notify("there?", Completion::visible_at_target);
    since = std::chrono::steady_clock::now();
  }
}

void Link::send(Letter letter) const {
  const auto bytes = letter.seal();
  await(peer.send(letter_tag, *bytes).then([bytes] {}));
}

void Link::open_with(Letter letter, bool quiet) const {
  const auto bytes = letter.seal();
  Future<> taken = peer.send_sync(letter_tag, *bytes).then([bytes] {});
  if (!quiet && !taken.wait_for(unremarked_wait)) {
    std::cout << "Waiting for " << peer.name() << ", which is busy, or is not a `weft cp` server\n" << std::flush;
  }
  await(std::move(taken));
}

Letter Link::receive(std::optional<std::chrono::seconds> within) const {
  Future<OwnedMessage> arriving = worker.receive(Match{letter_tag}.from(peer));
  if (within) arriving.timeout(*within);
  Letter letter;
  letter.bytes_ = text_in(await(std::move(arriving)));
  const std::string_view body = letter.take(letter.bytes_.size() - sizeof(std::uint64_t));
  if (letter.take_number() != crc32c(std::as_bytes(std::span{body}))) {
    throw std::runtime_error{"a message was damaged on the way: its checksum is wrong"};
  }
  letter.bytes_.resize(body.size());
  letter.taken_ = 0;
  return letter;
}

void Link::converse(const std::function<void()>& part) const {
  const Result<void> outcome = attempt(part);
  if (outcome.error() == Errc::closed || outcome.error() == Errc::peer_lost) {
    const auto reason = worker.receive(Match{failure_tag}.from(peer)).timeout(parting_time).result();
    if (reason) throw std::runtime_error{peer.name() + " says: " + printable(text_in(*reason))};
  } else if (!outcome) {
    std::ignore = peer.send(failure_tag, outcome.message()).timeout(parting_time).result();
  }
  peer.close().timeout(parting_time).wait_for(parting_time);
  outcome.value();
}

}  // namespace weft::apps::cp

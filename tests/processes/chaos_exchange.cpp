// An exchange fails only with its connection. Anything else that goes wrong ends the process.
#include "processes/chaos_exchange.hpp"

#include <numeric>

namespace weft::test {

void insist(const ::testing::AssertionResult& result, std::string_view what) {
  if (result) return;
  ADD_FAILURE() << what << ": " << result.message();
  exit_abruptly();
}
void insist(bool is_so, std::string_view what) { insist(::testing::AssertionResult{is_so}, what); }

Future<std::size_t> Exchange::ask(ChaosRequest request, ConstBuffer payload, MutableBuffer answer) const {
  Future<Message> reply = peer.receive(Tag{what.seed}, answer);
  Future<void> sent = peer.send_active(request, {&what, sizeof what}, payload);
  const auto [message, nothing] = co_await when_all(std::move(reply), std::move(sent));
  co_return message.size;
}

Future<void> Exchange::by_tag() {
  Future<Message> reply = peer.receive(Tag{what.seed}, room());
  Future<void> sent =
      what.size % 4 == 0 ? peer.send_sync(Tag{what.seed}, source()) : peer.send(Tag{what.seed}, source());
  const auto [message, nothing] = co_await when_all(std::move(reply), std::move(sent));
  insist(message.size == what.size, "the size of a reply");
  insist(holds(room().bytes(), what.seed + 1), "a reply");
}

Future<void> Exchange::by_active_message() {
  Future<std::size_t> checked = ask(check_payload, source());
  co_await checked;
}

Future<void> Exchange::by_put_and_read() {
  const RemoteSlice there = remote.slice(what.offset, what.size);
  Future<Message> reply = peer.receive(Tag{what.seed}, MutableBuffer{});
  Future<void> put = peer.put(source(), there, Signal::note({&what, sizeof what}));
  co_await when_all(std::move(reply), std::move(put));
  Future<void> read = peer.read(room(), there);
  co_await read;
  insist(holds(room().bytes(), what.seed), "a read");
}

Future<void> Exchange::by_lists() {
  // Pieces go to every other place, last first.
  const std::size_t piece = 1 + what.size / (1 + what.seed % 300);
  std::vector<Element> out;
  std::vector<Element> back;
  for (std::size_t at = 0; at < what.size; at += piece) {
    const std::size_t size = std::min(piece, what.size - at);
    const RemoteSlice there = remote.slice(what.offset + 2 * (what.size - at - size), size);
    out.emplace_back(local.slice(at, size), there);
    back.emplace_back(local.slice(chaos_window + at, size), there);
  }
  Future<void> put = peer.put(out, Signal::add(word));
  ++count;
  co_await when_all(std::move(put), peer.flush());
  co_await peer.read(back);
  insist(holds(room().bytes(), what.seed), "a list, put and read back");
}

Future<void> Exchange::by_pages() {
  const std::size_t page = 1 + what.size / (2 + what.seed % 60);
  const RemoteSlice window = remote.slice(what.offset, what.size);
  const PageTable out{source(), page};
  const PageTable back{room(), page};
  const RemotePageTable there{window, page};
  std::vector<std::uint32_t> forwards(out.size());
  std::iota(forwards.begin(), forwards.end(), 0U);
  const std::vector<std::uint32_t> backwards(forwards.rbegin(), forwards.rend());
  Future<void> put = peer.put(out[forwards], there[backwards], {}, Completion::visible_at_target);
  co_await put;
  Future<void> read = peer.read(back[forwards], there[backwards]);
  co_await read;
  insist(holds(room().bytes().first(out.size() * page), what.seed), "pages, put and read back");
}

Future<void> Exchange::by_grant() {
  Bytes key(Key::max_size);
  Future<std::size_t> granted = ask(grant_window, {}, key);
  key.resize(co_await granted);
  const RemoteRegion window = context.import_key(key);
  Future<void> put = peer.put(source(), window, {}, Completion::visible_at_target);
  co_await put;
  Future<std::size_t> revoked = ask(revoke_window);
  co_await revoked;
  Future<void> late = peer.put(room(), window, {}, Completion::visible_at_target);
  const Result<void> refusal = co_await late.as_result();
  if (refusal.error() != Errc::revoked) refusal.value();
  insist(!refusal, "a put after a revoke");

  // The note says that the first put's bytes are still there.
  Future<Message> reply = peer.receive(Tag{what.seed}, MutableBuffer{});
  Future<void> told = peer.notify({&what, sizeof what});
  co_await when_all(std::move(reply), std::move(told));
}

Future<void> Exchange::by_abort_and_put() {
  Future<void> aborted = peer.put(room(), remote.slice(what.offset, what.size));
  aborted.cancel();
  const Result<void> outcome = co_await aborted.as_result();
  if (outcome.error() != Errc::cancelled) outcome.value();
  Future<void> again = by_put_and_read();
  co_await again;
}

Future<void> Exchange::by_atomics() {
  const std::uint64_t added_to = co_await peer.fetch_add(word, what.size);
  const std::uint64_t replaced = co_await peer.compare_swap(word, count + what.size, what.seed / 4);
  const std::uint64_t swapped = co_await peer.swap(word, what.seed / 2);
  insist(added_to == count && replaced == count + what.size && swapped == what.seed / 4, "the value before an atomic");
  count = what.seed / 2;
}

}  // namespace weft::test

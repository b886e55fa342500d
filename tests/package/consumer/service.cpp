// Moves pages between two processes, by way of all that crosses the library's border: futures and their pool,
// coroutines, handlers, exceptions and error codes. It prints Weft's version if every byte is right.
#include <weft/cuda.hpp>
#include <weft/weft.hpp>

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <stdexcept>
#include <thread>

namespace {

using namespace std::chrono_literals;

constexpr std::size_t page_size = 256 << 10;
constexpr std::array from{0, 1, 2, 3};
constexpr std::array to{2, 0, 3, 1};
constexpr weft::Tag key_tag{1};

void require(bool condition, const char* what) {
  if (!condition) throw std::logic_error{what};
}

weft::Future<> store(const weft::Context& context, const weft::Worker& worker, const weft::Listener& listener) {
  const weft::Endpoint peer = co_await listener.accept();
  const weft::Region pool = context.allocate(to.size() * page_size);
  const weft::Key key = pool.key();
  co_await peer.send(key_tag, key);

  const weft::Note note = co_await worker.next_note();
  require(note.id() == 42, "the note is wrong");
  for (std::size_t i = 0; i < to.size(); ++i) {
    const auto expected = static_cast<std::byte>(from[i] + 1);
    const std::span<std::byte> page = pool.bytes().subspan(to[i] * page_size, page_size);
    require(std::ranges::count(page, expected) == page_size, "a page is wrong");
  }
  co_await peer.closed();
}

weft::Future<> fill(const weft::Context& context, const weft::Worker& worker, std::string address) {
  const weft::Endpoint peer = co_await worker.connect(address);
  const weft::OwnedMessage key = co_await worker.receive(key_tag);
  const weft::RemotePageTable theirs{context.import_key(key.bytes), page_size};

  const weft::Region pool = context.allocate(from.size() * page_size);
  for (const int page : from)
    std::ranges::fill(pool.slice(page * page_size, page_size).bytes(), static_cast<std::byte>(page + 1));
  weft::PageTable mine;
  mine.add(pool, page_size, page_size, from.size());
  co_await weft::when_all(peer.put(mine[from], theirs[to], weft::Signal::note(42)), peer.flush());
  co_await peer.close();
}

void check_errors(const weft::Context& context, const weft::Worker& worker) {
  try {
    (void)context.import_key(std::string_view{"no key"});
    require(false, "a bad key was taken");
  } catch (const weft::Exception& thrown) {
    require(thrown.code() == weft::Errc::invalid_key, "the library's error code is not the program's");
  }

  const auto thrown = weft::attempt([] { throw weft::Exception{weft::Error{weft::Errc::revoked, "mine"}}; });
  require(thrown.error() == weft::Errc::revoked, "the program's exception is not the library's");
  require(worker.run([] { return 7; }).get() == 7, "a function did not run on the worker");
  require(weft::DeviceList{}.gpu() == -1, "an empty list has a GPU");

  // This thread's pool is filled by the library, used by the program, and emptied when the thread ends.
  std::error_code late;
  std::thread{[&] { late = worker.next_note().timeout(1ms).then([](const weft::Note&) {}).result().error(); }}.join();
  require(late == weft::Errc::timed_out, "a deadline did not pass");
}

void run() {
  std::array<int, 2> pipe_ends{};
  require(::pipe(pipe_ends.data()) == 0, "no pipe");
  const pid_t child = ::fork();
  require(child >= 0, "no child");
  ::close(pipe_ends[child == 0 ? 1 : 0]);

  const weft::Context context;
  const weft::Worker worker{context};
  std::uint16_t port = 0;
  if (child == 0) {
    require(::read(pipe_ends[0], &port, sizeof port) == sizeof port, "no port");
    return fill(context, worker, "127.0.0.1:" + std::to_string(port)).timeout(60s).get();
  }

  const weft::Listener listener = worker.listen();
  port = listener.port();
  require(::write(pipe_ends[1], &port, sizeof port) == sizeof port, "the port was not passed on");
  store(context, worker, listener).timeout(60s).get();
  int status = 0;
  require(::waitpid(child, &status, 0) == child && status == 0, "the child failed");
  check_errors(context, worker);
  std::cout << weft::version() << '\n';
}

}  // namespace

int main() {
  const weft::Result<void> result = weft::attempt(run);
  if (!result) std::cerr << result.message() << '\n';
  return result ? 0 : 1;
}

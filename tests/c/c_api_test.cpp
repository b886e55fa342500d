// The C API, between two workers of one process.
#include <weft.h>

#include <gmock/gmock.h>

#include <future>

#include "support/pair.hpp"

namespace weft::test {
namespace {

using ::testing::HasSubstr;

template <auto Free>
struct Freeing {
  void operator()(auto* handle) const { Free(handle); }
};
using CFuture = std::unique_ptr<weft_future, Freeing<weft_future_free>>;
using CError = std::unique_ptr<weft_error, Freeing<weft_error_free>>;

void require(weft_error* given) {
  if (const CError error{given}) throw std::runtime_error{weft_error_message(error.get())};
}

CFuture finished(weft_future* future) {
  if (!weft_future_wait(future, std::chrono::nanoseconds{patience}.count())) throw std::runtime_error{"it hangs"};
  return CFuture{future};
}

CFuture succeeded(weft_future* future) {
  CFuture done = finished(future);
  if (const weft_error* error = weft_future_error(future)) throw std::runtime_error{weft_error_message(error)};
  return done;
}

std::string failure(weft_future* future, int code) {
  const CFuture done = finished(future);
  EXPECT_EQ(weft_error_code(weft_future_error(future)), code);
  return weft_error_message(weft_future_error(future));
}

std::string failure(weft_error* given, int code) {
  const CError error{given};
  EXPECT_EQ(weft_error_code(given), code);
  return weft_error_message(given);
}

struct CSide {
  explicit CSide(const Link& link) {
    const std::array<const char*, 3> settings{"transports", link.lane.c_str(), nullptr};
    require(weft_context_new(settings.data(), &context));
    require(weft_worker_new(context, link.mode == Mode::threaded ? 0 : WEFT_INLINE, &worker));
    require(weft_allocate(context, size, WEFT_READ | WEFT_WRITE, &region));
  }
  CSide(const CSide&) = delete;
  CSide& operator=(const CSide&) = delete;
  ~CSide() {
    weft_context_free(context);
    weft_worker_free(worker);
    weft_endpoint_free(peer);
    weft_remote_free(remote);
    weft_region_free(region);
  }

  void import(const CSide& other) {
    std::array<char, WEFT_MAX_KEY_SIZE> key{};
    std::size_t key_size = 0;
    require(weft_region_key(other.region, key.data(), &key_size));
    require(weft_import_key(context, key.data(), key_size, &remote));
  }
  [[nodiscard]] char* bytes() const { return static_cast<char*>(weft_region_data(region)); }

  static constexpr std::size_t size = 1 << 20;
  weft_context* context = nullptr;
  weft_worker* worker = nullptr;
  weft_region* region = nullptr;
  weft_endpoint* peer = nullptr;
  weft_remote* remote = nullptr;
};

class FromC : public ::testing::TestWithParam<Link> {
 protected:
  FromC() {
    weft_listener* listener = nullptr;
    require(weft_listen(b.worker, "127.0.0.1:0", &listener));
    a.peer = weft_future_endpoint(succeeded(weft_connect(a.worker, weft_listener_address(listener))).get());
    b.peer = weft_future_endpoint(succeeded(weft_accept(listener)).get());
    weft_listener_free(listener);
    a.import(b);
  }

  CSide a{GetParam()};
  CSide b{GetParam()};
};
WEFT_ON_EVERY_LINK(FromC);

TEST_P(FromC, AMessageGivesItsTagSizeAndSource) {
  std::array<char, 8> room{};
  succeeded(weft_send(a.peer, 0x71, "hello", 5));
  const CFuture received = succeeded(weft_receive(b.worker, nullptr, 0x70, 0xf0, room.data(), room.size()));
  EXPECT_STREQ(room.data(), "hello");
  EXPECT_EQ(weft_future_value(received.get()), 0x71U);
  EXPECT_EQ(weft_future_size(received.get()), 5U);

  weft_endpoint* source = weft_future_endpoint(received.get());
  succeeded(weft_send(source, 2, "far too long", 12));
  weft_endpoint_free(source);
  const CFuture cut = finished(weft_receive(a.worker, a.peer, 2, UINT64_MAX, room.data(), room.size()));
  EXPECT_EQ(weft_error_code(weft_future_error(cut.get())), WEFT_TRUNCATED);
  EXPECT_EQ(weft_future_size(cut.get()), 12U);
}

TEST_P(FromC, ListsMoveAndSignal) {
  std::memset(a.bytes(), 'x', 300'000);
  std::memset(a.bytes() + 300'000, 'y', 7);
  const std::array<weft_piece, 2> pieces{{{0, 64, 300'000}, {300'000, 16, 7}}};
  const weft_signal note{.note = "done", .note_size = 4, .counter = nullptr, .counter_offset = 0, .amount = 0};
  succeeded(weft_put_list(a.peer, a.region, a.remote, pieces.data(), pieces.size(), &note, WEFT_URGENT));
  const CFuture told = succeeded(weft_next_note(b.worker, b.peer));
  EXPECT_EQ(std::string(static_cast<const char*>(weft_future_bytes(told.get())), weft_future_size(told.get())), "done");
  EXPECT_STREQ(b.bytes() + 16, "yyyyyyy");
  EXPECT_EQ(std::string{b.bytes() + 64}, std::string(300'000, 'x'));

  const weft_piece back{500'000, 16, 3};
  const weft_signal count{.note = nullptr, .note_size = 0, .counter = a.remote, .counter_offset = 8, .amount = 5};
  succeeded(weft_read_list(a.peer, a.region, a.remote, &back, 1, &count, WEFT_BACKGROUND));
  EXPECT_STREQ(a.bytes() + 500'000, "yyy");
  EXPECT_EQ(weft_future_value(succeeded(weft_wait_counter(b.worker, nullptr, b.region, 8, 5)).get()), 5U);
}

TEST_P(FromC, AtomicsGiveTheValueFromBefore) {
  EXPECT_EQ(weft_future_value(succeeded(weft_fetch_add(a.peer, a.remote, 8, 3)).get()), 0U);
  EXPECT_EQ(weft_future_value(succeeded(weft_swap(a.peer, a.remote, 8, 7)).get()), 3U);
  EXPECT_EQ(weft_future_value(succeeded(weft_compare_swap(a.peer, a.remote, 8, 7, 9)).get()), 7U);
  std::uint64_t word = 0;
  succeeded(weft_read(a.peer, &word, sizeof word, a.remote, 8, nullptr, 0));
  EXPECT_EQ(word, 9U);
}

TEST_P(FromC, AGrantOfRegisteredMemoryEndsAtItsRevoke) {
  std::array<char, 16> memory{};
  weft_region* region = nullptr;
  weft_grant* grant = nullptr;
  weft_remote* granted = nullptr;
  std::array<char, WEFT_MAX_KEY_SIZE> key{};
  std::size_t key_size = 0;
  require(weft_register(b.context, memory.data(), memory.size(), WEFT_WRITE, &region));
  require(weft_grant_new(region, 4, 8, WEFT_WRITE, &grant));
  require(weft_grant_key(grant, key.data(), &key_size));
  require(weft_import_key(a.context, key.data(), key_size, &granted));
  EXPECT_EQ(weft_remote_size(granted), 8U);
  succeeded(weft_put(a.peer, "one", 3, granted, 1, nullptr, WEFT_VISIBLE));
  succeeded(weft_revoke(grant));
  failure(weft_put(a.peer, "two", 3, granted, 1, nullptr, WEFT_VISIBLE), WEFT_REVOKED);
  EXPECT_STREQ(&memory[5], "one");
  weft_remote_free(granted);
  weft_region_free(region);
  weft_grant_free(grant);
}

TEST_P(FromC, ACallbackRunsOnceAlsoForAFutureThatWasFreed) {
  std::promise<std::size_t> size;
  const auto tell = [](weft_future* future, void* promise) {
    static_cast<std::promise<std::size_t>*>(promise)->set_value(weft_future_size(future));
  };
  weft_future* note = weft_next_note(b.worker, nullptr);
  ASSERT_TRUE(weft_future_watch(note, tell, &size));
  EXPECT_FALSE(weft_future_watch(note, tell, &size));
  weft_future_free(note);
  weft_future* closed = weft_closed(b.peer);
  EXPECT_FALSE(weft_future_watch(succeeded(weft_notify(a.peer, "abc", 3)).get(), tell, &size));
  succeeded(weft_flush(a.peer));
  succeeded(weft_close(a.peer));
  succeeded(closed);
  EXPECT_EQ(size.get_future().get(), 3U);
}

TEST_P(FromC, WatchingNeverCallsBackInsideTheCall) {
  static thread_local bool is_watching = false;
  const auto check = [](weft_future* /*future*/, void* /*argument*/) { EXPECT_FALSE(is_watching); };
  for (int round = 0; round < 2000; ++round) {
    weft_future* added = weft_fetch_add(a.peer, a.remote, 0, 1);
    is_watching = true;
    weft_future_watch(added, check, nullptr);
    is_watching = false;
    succeeded(added);
  }
}

TEST_P(FromC, CancelsAndDeadlinesReachAWatchedFuture) {
  const auto nothing = [](weft_future* /*future*/, void* /*argument*/) {};
  for (const bool is_watched : {false, true}) {
    weft_future* first = weft_next_note(b.worker, nullptr);
    weft_future* second = weft_next_note(b.worker, nullptr);
    EXPECT_TRUE(!is_watched ||
                (weft_future_watch(first, nothing, nullptr) && weft_future_watch(second, nothing, nullptr)));
    EXPECT_FALSE(weft_future_wait(first, 0));
    EXPECT_FALSE(weft_future_ready(first));
    weft_future_cancel(first);
    weft_future_timeout(second, 1000);
    failure(first, WEFT_CANCELLED);
    failure(second, WEFT_TIMED_OUT);
  }
}

TEST_P(FromC, BadArgumentsAreNamed) {
  const std::array<const char*, 2> lone{"paths", nullptr};
  const std::array<const char*, 3> wrong{"paths", "many", nullptr};
  weft_context* context = nullptr;
  weft_worker* worker = nullptr;
  weft_region* region = nullptr;
  EXPECT_THAT(failure(weft_context_new(lone.data(), &context), WEFT_INVALID_ARGUMENT), HasSubstr("paths has no value"));
  EXPECT_THAT(failure(weft_context_new(wrong.data(), &context), WEFT_INVALID_SETTING), HasSubstr("many"));
  EXPECT_THAT(failure(weft_context_new(nullptr, nullptr), WEFT_INVALID_ARGUMENT), HasSubstr("handle is NULL"));
  EXPECT_THAT(failure(weft_worker_new(a.context, 4, &worker), WEFT_INVALID_ARGUMENT), HasSubstr("flags 4"));
  EXPECT_THAT(failure(weft_allocate(a.context, 8, 4, &region), WEFT_INVALID_ARGUMENT), HasSubstr("access 4"));
  EXPECT_TRUE(context == nullptr && worker == nullptr && region == nullptr);

  EXPECT_THAT(failure(weft_send(nullptr, 1, "", 0), WEFT_INVALID_ARGUMENT), HasSubstr("the endpoint is NULL"));
  EXPECT_THAT(failure(weft_send(a.peer, 1, nullptr, 8), WEFT_INVALID_ARGUMENT), HasSubstr("null"));
  const auto put = [&](std::size_t offset, const weft_signal* signal, std::uint32_t flags) {
    return weft_put(a.peer, "ab", 2, a.remote, offset, signal, flags);
  };
  const weft_signal empty{};
  const weft_signal both{.note = "", .note_size = 1, .counter = a.remote, .counter_offset = 0, .amount = 1};
  EXPECT_THAT(failure(put(0, nullptr, 8), WEFT_INVALID_ARGUMENT), HasSubstr("flags 8"));
  EXPECT_THAT(failure(put(0, &both, 0), WEFT_INVALID_ARGUMENT), HasSubstr("both"));
  EXPECT_THAT(failure(put(0, &empty, 0), WEFT_INVALID_ARGUMENT), HasSubstr("no note"));
  failure(put(CSide::size - 1, nullptr, 0), WEFT_OUT_OF_BOUNDS);
  failure(weft_put_list(a.peer, a.region, a.remote, nullptr, 1, nullptr, 0), WEFT_INVALID_ARGUMENT);
  failure(static_cast<weft_future*>(nullptr), WEFT_OUT_OF_RESOURCES);
  EXPECT_STREQ(b.bytes(), "");
}

}  // namespace
}  // namespace weft::test

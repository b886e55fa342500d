// Futures by themselves: taking outcomes, chaining, coroutines, when_all, and the Asio adapter.
#include <gtest/gtest.h>

#include <weft/asio.hpp>
#include <weft/buffer.hpp>
#include <weft/when_all.hpp>

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/bind_executor.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/use_future.hpp>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <type_traits>
#include <vector>

namespace weft {
namespace {

using namespace std::chrono_literals;
namespace asio = boost::asio;

/// A future that the test completes, and that fails at once when it is cancelled or given a deadline.
template <class T>
struct Source {
  struct State final : detail::State<T> {
    void interrupt(Errc reason, detail::Clock::time_point /*when*/) override { this->fail({reason, "interrupted"}); }
    detail::Executor* driver() noexcept override { return nullptr; }
  };
  State* state = new State;
  Future<T> future{state};
};

[[maybe_unused]] constinit const Future<int> made_before_main;

Error lost() { return {Errc::peer_lost, "it is gone"}; }

TEST(Future, GivesItsValueOnceAndIsThenEmpty) {
  Source<std::unique_ptr<int>> source;
  EXPECT_FALSE(source.future.ready());
  EXPECT_FALSE(source.future.wait_for(1ms));
  source.state->succeed(std::make_unique<int>(7));
  EXPECT_TRUE(source.future.wait_for(0ms));
  EXPECT_EQ(*source.future.get(), 7);
  EXPECT_FALSE(source.future.valid());
  EXPECT_EQ(source.future.result().error(), Errc::invalid_argument);
}

TEST(Future, OfAnyKindTakesThePlaceOfAnyOtherAndFreesEachValueOnce) {
  using Shared = std::shared_ptr<int>;
  enum class Kind : std::uint8_t { empty, own_value, shared_state };
  const auto make = [](Kind kind, const Shared& value) {
    if (kind != Kind::shared_state)
      return kind == Kind::empty ? Future<Shared>{} : Future<Shared>{std::in_place, value};
    Source<Shared> source;
    source.state->succeed(value);
    return std::move(source.future);
  };
  for (const Kind old_kind : {Kind::empty, Kind::own_value, Kind::shared_state}) {
    for (const Kind new_kind : {Kind::empty, Kind::own_value, Kind::shared_state}) {
      const Shared old_value = std::make_shared<int>(1), new_value = std::make_shared<int>(2);
      Future<Shared> future = make(old_kind, old_value);
      future = make(new_kind, new_value);
      EXPECT_EQ(old_value.use_count(), 1);
      EXPECT_EQ(new_value.use_count(), new_kind == Kind::empty ? 1 : 2);
      EXPECT_EQ(future.valid(), new_kind != Kind::empty);
      if (future.valid()) {
        EXPECT_EQ(future.get(), new_value);
      }
      EXPECT_EQ(new_value.use_count(), 1);
      EXPECT_EQ(future.result().error(), Errc::invalid_argument);
    }
  }
}

TEST(Future, ThrowsOrReturnsTheSameError) {
  const Result<int> result = Future<int>{lost()}.result();
  EXPECT_EQ(result.error(), Errc::peer_lost);
  EXPECT_EQ(result.message(), "it is gone");
  try {
    Future<int>{lost()}.get();
    FAIL() << "nothing was thrown";
  } catch (const std::system_error& error) {
    EXPECT_EQ(error.code(), Errc::peer_lost);
    EXPECT_STREQ(error.what(), "it is gone");
  }
}

TEST(Future, MadeFromAnEmptyErrorFailsAsAnInvalidArgument) {
  EXPECT_EQ(Future<int>{Error{}}.result().error(), Errc::invalid_argument);
}

// Sending these would send addresses, and not what they point to.
static_assert(!std::is_convertible_v<std::vector<int*>&, ConstBuffer>);
static_assert(!std::is_convertible_v<std::vector<std::string_view>&, ConstBuffer>);
static_assert(std::is_convertible_v<std::vector<int>&, ConstBuffer>);

TEST(Future, WakesAThreadThatSleepsOnIt) {
  Source<int> source;
  const std::jthread producer{[&] {
    std::this_thread::sleep_for(20ms);
    source.state->succeed(3);
  }};
  EXPECT_TRUE(source.future.wait_for(std::chrono::hours::max()));
  EXPECT_EQ(source.future.get(), 3);
}

TEST(Future, DroppedBeforeItCompletesStillFreesItsValue) {
  const auto value = std::make_shared<int>();
  Source<std::shared_ptr<int>> source;
  source.future = {};
  source.state->succeed(value);
  EXPECT_EQ(value.use_count(), 1);
}

TEST(Then, PassesValuesOnAndAwaitsReturnedFutures) {
  Source<int> first;
  Source<int> second;
  Future<int> sum =
      first.future.then([&](int one) { return second.future.then([one](int two) { return one + two; }); });
  first.state->succeed(1);
  EXPECT_FALSE(sum.ready());
  second.state->succeed(2);
  EXPECT_EQ(sum.get(), 3);
}

TEST(Then, AnErrorSkipsFunctionsOfTheValueButNotOfTheResult) {
  bool has_run = false;
  const auto code = Future<int>{lost()}
                        .then([&](int) { has_run = true; })
                        .then([](const Result<void>& result) { return result.error(); })
                        .get();
  EXPECT_FALSE(has_run);
  EXPECT_EQ(code, Errc::peer_lost);
}

TEST(Then, AForeignExceptionComesOutAsItWentIn) {
  const auto throwing = [] { return Future<void>{std::in_place}.then([] { throw std::out_of_range{"mine"}; }); };
  EXPECT_THROW(throwing().get(), std::out_of_range);
  const Result<void> result = throwing().result();
  EXPECT_EQ(result.error(), Errc::exception);
  EXPECT_EQ(result.message(), "mine");
}

TEST(Then, AChainLongerThanTheStackCompletesAndCancels) {
  for (const bool cancels : {false, true}) {
    Source<int> source;
    Future<int> last = std::move(source.future);
    for (int link = 0; link < 100'000; ++link)
      last = last.then([](const Result<int>& value) { return value ? *value + 1 : 0; });
    if (cancels) {
      last.cancel();
    } else {
      source.state->succeed(1);
    }
    EXPECT_EQ(last.get(), cancels ? 99'999 : 100'001);
  }
}

TEST(Then, RunsExactlyOnceWhenItRacesWithCompletion) {
  std::vector<Source<int>> sources(20'000);
  std::atomic<std::size_t> runs{0};
  std::jthread producer{[&] {
    for (const Source<int>& source : sources) source.state->succeed(1);
  }};
  for (Source<int>& source : sources) source.future.then([&](int) { ++runs; });
  producer.join();
  EXPECT_EQ(runs, sources.size());
}

Future<int> errors_of_both(Future<int> first, Future<int> second) {
  const Result<int> one = co_await first.as_result();
  const Result<int> two = co_await second.as_result();
  co_return (one.error() == Errc::timed_out ? 1 : 0) + (two.error() == Errc::timed_out ? 1 : 0);
}

TEST(Coroutine, ADeadlineReachesWhatItAwaitsNowAndLater) {
  Source<int> first;
  Source<int> second;
  EXPECT_EQ(errors_of_both(std::move(first.future), std::move(second.future)).timeout(1ms).get(), 2);
}

TEST(WhenAll, WaitsForEveryPartAndReportsTheFirstFailureInOrder) {
  Source<int> slow;
  Source<void> late;
  auto all = when_all(std::move(slow.future), std::move(late.future), Future<int>{Error{Errc::closed, "third"}});
  late.state->fail(lost());
  EXPECT_FALSE(all.ready());
  slow.state->succeed(1);
  EXPECT_EQ(all.result().error(), Errc::peer_lost);
}

TEST(WhenAll, KeepsTheOrderOfValuesAndTakesNone) {
  std::vector<Source<int>> sources(3);
  std::vector<Future<int>> futures;
  futures.reserve(sources.size());
  for (Source<int>& source : sources) futures.push_back(std::move(source.future));
  auto all = when_all(std::move(futures));
  for (const int index : {2, 0, 1}) sources[static_cast<std::size_t>(index)].state->succeed(index);
  EXPECT_EQ(all.get(), (std::vector{0, 1, 2}));
  EXPECT_TRUE(when_all(std::vector<Future<void>>{}).result());
}

TEST(WhenAll, CancellingReachesEveryPart) {
  Source<void> first;
  Source<void> second;
  Future<void> all = when_all(std::move(first.future), std::move(second.future));
  all.cancel();
  ASSERT_TRUE(all.ready());
  EXPECT_EQ(all.result().error(), Errc::cancelled);
}

TEST(AsioAdapter, RunsACallbackOnItsExecutorWhichItKeepsBusy) {
  asio::io_context context;
  Source<int> source;
  int seen = 0;
  const std::thread::id here = std::this_thread::get_id();
  async_wait(std::move(source.future), asio::bind_executor(context, [&](boost::system::error_code error, int value) {
               EXPECT_FALSE(error);
               EXPECT_EQ(std::this_thread::get_id(), here);
               seen = value;
             }));
  const std::jthread producer{[&] { source.state->succeed(5); }};
  context.run();
  EXPECT_EQ(seen, 5);
}

asio::awaitable<void> await_value_then_error(int* value, std::error_code* code) {
  *value = co_await async_wait(Future<int>{std::in_place, 9}, asio::use_awaitable);
  try {
    Future<void> failed{lost()};
    co_await async_wait(std::move(failed), asio::use_awaitable);
  } catch (const boost::system::system_error& error) {
    *code = error.code();
  }
}

TEST(AsioAdapter, WorksInAnAsioCoroutine) {
  asio::io_context context;
  int value = 0;
  std::error_code code;
  asio::co_spawn(context, await_value_then_error(&value, &code), asio::detached);
  context.run();
  EXPECT_EQ(value, 9);
  EXPECT_EQ(code, Errc::peer_lost);
}

TEST(AsioAdapter, GivesAStandardFuture) {
  EXPECT_EQ(async_wait(Future<int>{std::in_place, 4}, asio::use_future).get(), 4);
}

TEST(AsioAdapter, AsioCancellationCancelsTheOperation) {
  asio::io_context context;
  asio::cancellation_signal signal;
  Source<void> source;
  std::error_code code;
  const auto handler = [&](boost::system::error_code error) { code = error; };
  async_wait(std::move(source.future),
             asio::bind_cancellation_slot(signal.slot(), asio::bind_executor(context, handler)));
  signal.emit(asio::cancellation_type::terminal);
  context.run();
  EXPECT_EQ(code, Errc::cancelled);
}

}  // namespace
}  // namespace weft

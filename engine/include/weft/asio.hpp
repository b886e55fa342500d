// Adapts a future to any Asio completion token. Only this header needs Boost.
#pragma once

#include <weft/future.hpp>

#include <boost/asio/associated_cancellation_slot.hpp>
#include <boost/asio/associated_executor.hpp>
#include <boost/asio/async_result.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/system/error_code.hpp>

namespace weft {

/// `co_await weft::async_wait(peer.send(tag, bytes), asio::use_awaitable)`, or with a callback or `use_future`.
///
/// The handler is `void(boost::system::error_code, T)`. It runs on its associated executor, never inside this call,
/// and the code compares equal to `make_error_code(Errc::...)`. Asio's cancellation cancels the operation.
/// Asio does not drive an inline worker: use a threaded one, or keep calling `progress()`.
template <class T, class Token>
auto async_wait(Future<T> future, Token&& token) {
  using boost::system::error_code;
  using Signature = std::conditional_t<std::is_void_v<T>, void(error_code), void(error_code, detail::Stored<T>)>;
  const auto start = [](auto handler, Future<T> awaited) {
    auto slot = boost::asio::get_associated_cancellation_slot(handler);
    if (slot.is_connected() && !awaited.ready()) {
      slot.assign([state = detail::Ref<detail::StateBase>{awaited.detail_state()}](boost::asio::cancellation_type) {
        if (!state->ready()) state->interrupt(Errc::cancelled, {});
      });
    }
    auto guard = boost::asio::make_work_guard(boost::asio::get_associated_executor(handler));
    awaited.then([handler = std::move(handler), guard = std::move(guard), slot](Result<T> result) mutable {
      boost::asio::post(guard.get_executor(),
                        [handler = std::move(handler), result = std::move(result), slot]() mutable {
                          slot.clear();
                          const error_code error = result ? error_code{} : error_code{result.error()};
                          if constexpr (std::is_void_v<T>) {
                            std::move(handler)(error);
                          } else {
                            std::move(handler)(error, result ? std::move(*result) : T{});
                          }
                        });
    });
  };
  return boost::asio::async_initiate<Token, Signature>(start, token, std::move(future));
}

}  // namespace weft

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
namespace detail {

template <class T>
struct AsioSignature {
  using type = void(boost::system::error_code, T);
};
template <>
struct AsioSignature<void> {
  using type = void(boost::system::error_code);
};

struct StartAsioWait {
  template <class Handler, class T>
  void operator()(Handler handler, Future<T> future) const {
    auto slot = boost::asio::get_associated_cancellation_slot(handler);
    if (slot.is_connected() && !future.ready()) {
      slot.assign([state = Ref<StateBase>{future.detail_state()}](boost::asio::cancellation_type /*any*/) {
        if (!state->ready()) state->interrupt(Errc::cancelled, {});
      });
    }
    auto guard = boost::asio::make_work_guard(boost::asio::get_associated_executor(handler));
    future.then([handler = std::move(handler), guard = std::move(guard), slot](Result<T> result) mutable {
      boost::asio::post(guard.get_executor(),
                        [handler = std::move(handler), result = std::move(result), slot]() mutable {
                          slot.clear();
                          boost::system::error_code error;
                          if (!result) error = result.error();
                          if constexpr (std::is_void_v<T>) {
                            std::move(handler)(error);
                          } else {
                            std::move(handler)(error, result ? std::move(*result) : T{});
                          }
                        });
    });
  }
};

}  // namespace detail

/// `co_await weft::async_wait(peer.send(tag, bytes), asio::use_awaitable)`, or with a callback or `use_future`.
///
/// The handler is `void(boost::system::error_code, T)`. It runs on its associated executor, never inside this call,
/// and the code compares equal to `make_error_code(Errc::...)`. Asio's cancellation cancels the operation.
/// Asio does not drive an inline worker: use a threaded one, or keep calling `progress()`.
template <class T, class Token>
auto async_wait(Future<T> future, Token&& token) {
  return boost::asio::async_initiate<Token, typename detail::AsioSignature<T>::type>(detail::StartAsioWait{}, token,
                                                                                     std::move(future));
}

}  // namespace weft

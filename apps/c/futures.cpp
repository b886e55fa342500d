// The C API's errors and futures.
#include "handles.hpp"

namespace weft::c {
namespace {

static_assert(WEFT_OUTCOME_UNKNOWN == static_cast<int>(Errc::outcome_unknown));

const weft_error memory_error{{Errc::out_of_resources, "out of memory"}};

template <class T>
void settle(weft_future& future, Result<T> result) noexcept {
  if (result) future.value = std::move(*result);
  future.error = {result.failure()};
  future.is_settled = true;
}

/// The future that this thread is about to watch. It is cleared if that has just completed.
thread_local weft_future* being_watched = nullptr;

/// If there is no memory for the coroutine, `pending` is still whole.
template <class T>
Future<> call_back(Future<T>* pending, weft_future* future, void (*callback)(weft_future*, void*), void* argument) {
  ++future->owners;
  settle(*future, co_await pending->as_result());
  if (being_watched == future) {
    being_watched = nullptr;
  } else {
    callback(future, argument);
  }
  weft_future_free(future);
}

/// Runs `function`, although a callback may free the future meanwhile. False if there was no memory for it.
template <class Function>
bool holding(weft_future* future, Function function) noexcept {
  ++future->owners;
  const bool has_run = static_cast<bool>(attempt(function));
  weft_future_free(future);
  return has_run;
}

/// Calls `function` with whichever future stands for the operation now.
template <class Function>
auto with_pending(weft_future& future, Function function) {
  return future.watcher.valid() ? function(future.watcher) : std::visit(function, future.operation);
}

template <class T>
const T* value_of(weft_future* future) noexcept {
  return future != nullptr && weft_future_wait(future, -1) ? std::get_if<T>(&future->value) : nullptr;
}

std::chrono::nanoseconds time_of(std::uint64_t count) noexcept {
  return std::chrono::nanoseconds{std::min<std::uint64_t>(count, INT64_MAX)};
}

}  // namespace

weft_error* out_of_memory() noexcept { return const_cast<weft_error*>(&memory_error); }

}  // namespace weft::c

using namespace weft;
using namespace weft::c;

int weft_error_code(const weft_error* error) { return error != nullptr ? error->code().value() : WEFT_OK; }
const char* weft_error_message(const weft_error* error) { return error != nullptr ? error->message().c_str() : ""; }
bool weft_error_is_outcome_unknown(const weft_error* error) { return error != nullptr && error->is_outcome_unknown(); }
void weft_error_free(weft_error* error) {
  if (error != out_of_memory()) delete error;
}

bool weft_future_ready(const weft_future* future) {
  if (future == nullptr || future->is_settled) return true;
  return !future->watcher.valid() && std::visit([](const auto& pending) { return pending.ready(); }, future->operation);
}

bool weft_future_wait(weft_future* future, int64_t nanoseconds) {
  if (future == nullptr || future->is_settled) return true;
  bool is_settled = false;
  holding(future, [&] {
    const auto wait = [=](auto& pending) { return pending.wait_for(time_of(static_cast<std::uint64_t>(nanoseconds))); };
    if (with_pending(*future, wait) && !future->watcher.valid())
      std::visit([&](auto& ready) { settle(*future, ready.result()); }, future->operation);
    is_settled = future->is_settled;
  });
  return is_settled;
}

void weft_future_cancel(weft_future* future) {
  if (future == nullptr || future->is_settled) return;
  holding(future, [&] { with_pending(*future, [](auto& pending) { pending.cancel(); }); });
}

void weft_future_timeout(weft_future* future, uint64_t nanoseconds) {
  if (future == nullptr || future->is_settled) return;
  holding(future, [&] { with_pending(*future, [=](auto& pending) { pending.timeout(time_of(nanoseconds)); }); });
}

bool weft_future_watch(weft_future* future, void (*callback)(weft_future*, void*), void* argument) {
  if (callback == nullptr || weft_future_ready(future) || future->watcher.valid()) return false;
  const auto watch = [=](auto& pending) { return call_back(&pending, future, callback, argument); };
  being_watched = future;
  const bool has_run = holding(future, [&] { future->watcher = std::visit(watch, future->operation); });
  const bool is_pending = std::exchange(being_watched, nullptr) != nullptr;
  if (has_run) return is_pending;
  weft_future_cancel(future);
  weft_future_wait(future, -1);
  return false;
}

const weft_error* weft_future_error(weft_future* future) {
  if (future == nullptr || !weft_future_wait(future, -1)) return out_of_memory();
  return future->error ? &future->error : nullptr;
}

uint64_t weft_future_value(weft_future* future) {
  if (const auto* message = value_of<Message>(future)) return message->tag.value;
  const auto* number = value_of<std::uint64_t>(future);
  return number != nullptr ? *number : 0;
}

size_t weft_future_size(weft_future* future) {
  if (const auto* message = value_of<Message>(future)) return message->size;
  if (const auto* note = value_of<Note>(future)) return note->bytes().size();
  return future != nullptr ? future->error.real_size() : 0;
}

const void* weft_future_bytes(weft_future* future) {
  const auto* note = value_of<Note>(future);
  return note != nullptr ? note->bytes().data() : nullptr;
}

weft_endpoint* weft_future_endpoint(weft_future* future) {
  const auto* peer = value_of<Endpoint>(future);
  if (const auto* message = value_of<Message>(future)) peer = &message->source;
  if (const auto* note = value_of<Note>(future)) peer = &note->source;
  return peer != nullptr ? new (std::nothrow) weft_endpoint{*peer} : nullptr;
}

void weft_future_free(weft_future* future) {
  if (future != nullptr && --future->owners == 0) delete future;
}

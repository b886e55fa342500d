// The error category, and the shared body of an Error.
#include <weft/error.hpp>

#include <array>
#include <atomic>
#include <new>

#include "engine/support/error_internals.hpp"
#include "engine/support/fork.hpp"

namespace weft {
namespace {

class Category final : public std::error_category {
 public:
  [[nodiscard]] const char* name() const noexcept override { return "weft"; }
  [[nodiscard]] std::string message(int code) const override {
    static constexpr std::array names{"success",
                                      "invalid argument",
                                      "invalid setting",
                                      "out of bounds",
                                      "length mismatch",
                                      "misaligned",
                                      "access denied",
                                      "mixed memory",
                                      "invalid key",
                                      "wrong peer",
                                      "stale key",
                                      "revoked",
                                      "truncated",
                                      "withdrawn",
                                      "cancelled",
                                      "timed out",
                                      "closed",
                                      "peer lost",
                                      "connection refused",
                                      "unreachable",
                                      "address unavailable",
                                      "protocol error",
                                      "limit exceeded",
                                      "out of resources",
                                      "fallback forbidden",
                                      "would deadlock",
                                      "exception",
                                      "GPU failure",
                                      "outcome unknown"};
    static_assert(names.size() == static_cast<std::size_t>(Errc::outcome_unknown) + 1);
    const auto index = static_cast<std::size_t>(code);
    return index < names.size() ? names[index] : "unknown error";
  }
};

// Relaxed throughout: the order that matters is that of one thread, which sees an error and then posts an operation.
std::atomic<std::uint64_t> errors_seen{0};

}  // namespace

const std::error_category& error_category() noexcept {
  return detail::made_once([] { return Category{}; });
}

struct Error::Body {
  Errc code;
  std::string message;
  std::uint64_t real_size;
  std::exception_ptr original;
  bool is_outcome_unknown = false;
  Error quoted{};
  mutable std::uint64_t seen_as = 0;  // Only through `std::atomic_ref`, once the body is shared.
};

Error::Error(Errc code, std::string message, std::uint64_t real_size)
    : body_(std::make_shared<Body>(Body{code, std::move(message), real_size, nullptr})) {}

Error Error::from_current_exception() {
  Body body{Errc::exception, "an exception of unknown type", 0, std::current_exception()};
  try {
    throw;
  } catch (const Exception& exception) {
    return exception.error();
  } catch (const std::bad_alloc&) {
    body.code = Errc::out_of_resources;
    body.message = "out of memory";
  } catch (const std::exception& exception) {
    body.message = exception.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the default message says all there is to say.
  }
  Error error;
  error.body_ = std::make_shared<Body>(std::move(body));
  return error;
}

std::error_code Error::code() const noexcept { return body_ ? make_error_code(body_->code) : std::error_code{}; }

const std::string& Error::message() const noexcept {
  return body_ ? body_->message : detail::made_once([] { return std::string{}; });
}

std::uint64_t Error::real_size() const noexcept { return body_ ? body_->real_size : 0; }

bool Error::is_outcome_unknown() const noexcept {
  return body_ && (body_->is_outcome_unknown || body_->code == Errc::outcome_unknown);
}

void Error::detail_mark_seen() const noexcept {
  for (const Error* error = this; error->body_; error = &error->body_->quoted)
    detail::ErrorInternals::mark_foreseen(*error, detail::ErrorInternals::foresee());
}

void Error::raise() const {
  if (body_ && body_->original) std::rethrow_exception(body_->original);
  throw Exception{*this};
}

namespace detail {

Error ErrorInternals::with_unknown_outcome(const Error& error) {
  const Error::Body& body = *error.body_;
  Error marked;
  marked.body_ = std::make_shared<Error::Body>(Error::Body{body.code, body.message, body.real_size, nullptr, true});
  return marked;
}

Error ErrorInternals::quoting(const Error& error, const Error& cause) {
  const Error::Body& body = *error.body_;
  Error linked;
  linked.body_ =
      std::make_shared<Error::Body>(Error::Body{body.code, body.message, body.real_size, nullptr, false, cause});
  return linked;
}

std::uint64_t ErrorInternals::count_seen() noexcept { return errors_seen.load(std::memory_order_relaxed); }

std::uint64_t ErrorInternals::foresee() noexcept { return errors_seen.fetch_add(1, std::memory_order_relaxed) + 1; }

void ErrorInternals::mark_foreseen(const Error& error, std::uint64_t count) noexcept {
  std::uint64_t unseen = 0;
  std::atomic_ref{error.body_->seen_as}.compare_exchange_strong(unseen, count, std::memory_order_relaxed);
}

std::uint64_t ErrorInternals::seen_as(const Error& error) noexcept {
  return error ? std::atomic_ref{error.body_->seen_as}.load(std::memory_order_relaxed) : 0;
}

bool ErrorInternals::is_dropped_unseen(const Error& error) noexcept {
  return error.body_.use_count() == 1 && seen_as(error) == 0;
}

}  // namespace detail

}  // namespace weft

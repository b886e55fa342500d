// The error category, and the shared body of an Error.
#include <weft/error.hpp>

#include <array>
#include <new>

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

}  // namespace

const std::error_category& error_category() noexcept {
  static const Category category;
  return category;
}

struct Error::Body {
  Errc code;
  std::string message;
  std::uint64_t real_size;
  std::exception_ptr original;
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
  static const std::string none;
  return body_ ? body_->message : none;
}

std::uint64_t Error::real_size() const noexcept { return body_ ? body_->real_size : 0; }

void Error::raise() const {
  if (body_ && body_->original) std::rethrow_exception(body_->original);
  throw Exception{*this};
}

}  // namespace weft

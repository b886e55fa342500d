// How Weft says what went wrong: a code to branch on, and a message to read.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>

namespace weft {
namespace detail {
struct ErrorInternals;
}

/// The values travel between peers, so each keeps its number for good.
enum class Errc : std::uint8_t {
  invalid_argument = 1,  ///< The call makes no sense as written.
  invalid_setting,       ///< A setting, or a line of a settings or hints file, is wrong.
  out_of_bounds,         ///< A slice or page index reaches outside its region or table.
  length_mismatch,       ///< The two sides of an element differ in length.
  misaligned,            ///< A counter or atomic word is not 8-byte aligned.
  access_denied,         ///< The key lacks the right, or the local memory is read-only.
  mixed_memory,          ///< One side of a list mixes host and GPU memory, or two GPUs.
  invalid_key,           ///< The bytes are not a key, or were damaged on the way.
  wrong_peer,            ///< The key comes from another context, or from before the peer restarted.
  stale_key,             ///< The key's region was released.
  revoked,               ///< The grant was revoked.
  truncated,             ///< The message is larger than the buffer.
  withdrawn,             ///< The other side gave up a message that was already matched.
  cancelled,             ///< `cancel()` took effect.
  timed_out,             ///< A deadline passed.
  closed,                ///< The endpoint, listener or worker was closed.
  peer_lost,             ///< The peer died, or no path reaches it.
  connection_refused,    ///< Nothing listens there, or the listener said no.
  unreachable,           ///< The name does not resolve, there is no route, or the two sides share no lane.
  address_unavailable,   ///< The address cannot be listened on.
  protocol_error,        ///< The peer sent something that Weft never sends.
  limit_exceeded,        ///< A stated limit was passed.
  out_of_resources,      ///< The system has no more memory or descriptors to give.
  fallback_forbidden,    ///< Only a slower way works, and the settings forbid it.
  would_deadlock,        ///< An active-message handler tried to block.
  exception,             ///< A continuation or coroutine threw something of its own.
  gpu_failure,           ///< CUDA is missing, or a call of it failed, here or at the peer.
  outcome_unknown,       ///< A note or an atomic had been sent, and it takes effect once or not at all.
};

const std::error_category& error_category() noexcept;
inline std::error_code make_error_code(Errc code) noexcept { return {static_cast<int>(code), error_category()}; }

/// A failure, or none. Cheap to copy, and safe to share between threads.
class Error {
 public:
  Error() = default;
  Error(Errc code, std::string message, std::uint64_t real_size = 0);

  /// Wraps the exception being handled, so that `raise()` throws that very exception again.
  static Error from_current_exception();

  explicit operator bool() const noexcept { return body_ != nullptr; }
  [[nodiscard]] std::error_code code() const noexcept;
  [[nodiscard]] const std::string& message() const noexcept;
  /// For a message that was too large for its receive, the size of all of it. Otherwise 0.
  [[nodiscard]] std::uint64_t real_size() const noexcept;
  /// Whether the operation's signal, or the atomic, had been sent and may take effect in spite of this failure.
  [[nodiscard]] bool is_outcome_unknown() const noexcept;
  [[noreturn]] void raise() const;

  /// Records that the program has been given this error. Not part of the API.
  void detail_mark_seen() const noexcept;

 private:
  friend detail::ErrorInternals;
  struct Body;
  std::shared_ptr<const Body> body_;
};

/// What the throwing forms throw. `what()` is the error's message.
class Exception : public std::system_error {
 public:
  explicit Exception(Error error) : std::system_error(error.code()), error_(std::move(error)) {}
  [[nodiscard]] const char* what() const noexcept override { return error_.message().c_str(); }
  [[nodiscard]] const Error& error() const noexcept { return error_; }

 private:
  Error error_;
};

}  // namespace weft

template <>
struct std::is_error_code_enum<weft::Errc> : std::true_type {};

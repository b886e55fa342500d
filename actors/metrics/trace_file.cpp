// Finding a free name for the trace, and appending events to it.
#include "actors/metrics/trace_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <tuple>

#include "engine/observe/log.hpp"

namespace weft::detail {
namespace {

constexpr std::string_view closing_bracket = "\n]\n";

bool write_all_at(int file, std::string_view text, std::uint64_t offset) {
  while (!text.empty()) {
    const ssize_t written = ::pwrite(file, text.data(), text.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return false;
    text.remove_prefix(static_cast<std::size_t>(written));
    offset += static_cast<std::uint64_t>(written);
  }
  return true;
}

[[noreturn]] void refuse_trace(const std::string& path, std::string_view reason) {
  make_error(Errc::invalid_setting, "WEFT_TRACE: cannot write \"", path, "\": ", reason,
             ". Name a file in a folder that this process may write to.")
      .raise();
}

}  // namespace

void append_json_string(std::string& json, std::string_view text) {
  json += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter >= ' ' && letter <= '~' ? letter : '?';  // A peer's words need not be UTF-8.
  }
  json += '"';
}

TraceFile::TraceFile(const Config& config) : config_(config), process_(::getpid()) {
  std::error_code ignored;
  std::filesystem::path wanted{config.trace};
  const bool is_folder = std::filesystem::is_directory(wanted, ignored);
  if (is_folder) wanted /= "weft.json";
  const std::string extension = wanted.extension();
  const std::string stem = concat(wanted.replace_extension().string(), ".", process_);
  bool has_file = !is_folder && try_take(config.trace);
  for (unsigned number = 1; !has_file; ++number)
    has_file = try_take(concat(stem, number == 1 ? "" : concat(".", number), extension));

  std::string opening = concat("[\n", R"({"ph":"M","name":"process_name","pid":)", process_, R"(,"args":{"name":)");
  append_json_string(opening, program_invocation_short_name);
  opening += "}}";
  if (const std::string reason = write(opening); !reason.empty()) refuse_trace(path_, reason);
}

TraceFile::~TraceFile() {
  if (is_kept_ || ::getpid() != process_) return;
  std::ignore = was_there_ ? ::ftruncate(file_.get(), 0) : ::unlink(path_.c_str());
}

/// An empty file, such as one from `mktemp`, counts as free. The lock decides between processes that want it.
bool TraceFile::try_take(const std::string& path) {
  was_there_ = ::access(path.c_str(), F_OK) == 0;
  Fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666)};
  const int open_error = errno;
  struct stat status{};
  if (!file && ::stat(path.c_str(), &status) == 0 && status.st_size != 0) return false;  // Another user's trace.
  if (!file) refuse_trace(path, system_message(open_error));
  if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  if (::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) refuse_trace(path, "it is not a plain file");
  if (status.st_size != 0) return false;
  file_ = std::move(file);
  std::error_code ignored;
  path_ = std::filesystem::absolute(path, ignored);  // The process may change its folder.
  return true;
}

std::string TraceFile::write(std::string& events) {
  const std::size_t size = events.size();
  events += closing_bracket;
  if (end_ + events.size() > config_.trace_limit) return "it has reached WEFT_TRACE_LIMIT";
  const QuietWrites quiet;
  if (write_all_at(file_.get(), events, end_)) {
    end_ += size;
    return {};
  }
  std::string reason = system_message(errno);
  if (::ftruncate(file_.get(), static_cast<off_t>(end_)) == 0 && end_ != 0)
    write_all_at(file_.get(), closing_bracket, end_);
  return reason;
}

bool TraceFile::append(std::string& events) {
  if (::getpid() != process_) return false;  // A forked child has its parent's file, and a copy of its events.
  std::string reason;
  {
    const std::scoped_lock lock{mutex_};
    if (!file_) return false;
    reason = write(events);
    if (reason.empty()) return true;
    file_ = {};
  }
  log(config_, LogLevel::warning, "the trace in ", path_, " ends here: ", reason);
  return false;
}

}  // namespace weft::detail

// A seccomp filter that notifies, which unlike a preloaded library also works under the sanitizers.
#include "support/call_gate.hpp"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include "support/comes_true.hpp"

namespace weft::test {
namespace {

/// For this thread, and for the programs that it starts.
int notify_of(const std::vector<long>& calls) {
  std::vector<sock_filter> program{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const long call : calls) {
    program.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<std::uint32_t>(call), 0, 1));
    program.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF));
  }
  program.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog filter{.len = static_cast<unsigned short>(program.size()), .filter = program.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  return static_cast<int>(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter));
}

}  // namespace

bool CallGate::is_available() {
  return std::async(std::launch::async, [] { return close(notify_of({})) == 0; }).get();
}

CallGate::~CallGate() {
  ending_ = true;
  if (watcher_.joinable()) watcher_.join();
  if (notices_ >= 0) close(notices_);
}

void CallGate::guard(const std::function<void()>& start) {
  std::promise<void> filtered;
  auto starter = std::async(std::launch::async, [&] {
    notices_ = notify_of(watched_);
    filtered.set_value();
    start();
  });
  filtered.get_future().wait();
  watcher_ = std::thread{[this] { watch(); }};
  starter.get();
}

void CallGate::watch() {
  while (!ending_) {
    pollfd ready{.fd = notices_, .events = POLLIN, .revents = 0};
    if (poll(&ready, 1, 10) == 1 && (ready.revents & POLLIN) == 0) return;  // The program has ended.
    seccomp_notif notice{};
    if (ready.revents == 0 || ioctl(notices_, SECCOMP_IOCTL_NOTIF_RECV, &notice) != 0) continue;
    const std::scoped_lock lock{mutex_};
    calls_.push_back(notice.data.nr);
    if (wanted_ == notice.data.nr) {
      wanted_.reset();
      held_ = notice.id;
    } else {
      answer(notice.id, 0);
    }
  }
}

void CallGate::answer(std::uint64_t id, int error) const {
  const auto flags = static_cast<std::uint32_t>(error == 0 ? SECCOMP_USER_NOTIF_FLAG_CONTINUE : 0);
  seccomp_notif_resp response{.id = id, .val = 0, .error = -error, .flags = flags};
  ioctl(notices_, SECCOMP_IOCTL_NOTIF_SEND, &response);  // It fails if the caller was killed.
}

void CallGate::hold(long call) {
  const std::scoped_lock lock{mutex_};
  wanted_ = call;
}

void CallGate::await_held() {
  const bool came = comes_true([this] {
    const std::scoped_lock lock{mutex_};
    return held_.has_value();
  });
  if (!came) throw std::runtime_error{"the program never made the call"};
}

void CallGate::release(int error) {
  await_held();
  const std::scoped_lock lock{mutex_};
  answer(*std::exchange(held_, std::nullopt), error);
}

std::vector<long> CallGate::calls() {
  const std::scoped_lock lock{mutex_};
  return calls_;
}

}  // namespace weft::test

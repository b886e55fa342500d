// Parcels go over a socket pair, and not through Weft, so a case that fails leaves the next ones a way to the child.
#include "support/child.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

namespace weft::bench::child {
namespace {

struct Line {
  int socket = -1;
  unsigned unanswered = 0;
};

Line& line() {
  static Line only;
  return only;
}

bool write_to(int socket, const Parcel& parcel) {
  return ::send(socket, &parcel, sizeof parcel, MSG_NOSIGNAL) == sizeof parcel;
}
bool read_from(int socket, Parcel& parcel) { return recv(socket, &parcel, sizeof parcel, 0) == sizeof parcel; }

[[noreturn]] void serve(int socket) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (Parcel parcel; read_from(socket, parcel);) {
    try {
      parcel.open(parcel);
    } catch (const std::exception& error) {
      parcel = {};
      std::string_view{error.what()}.copy(parcel.bytes.data(), parcel.bytes.size() - 1);
    }
    if (!write_to(socket, parcel)) break;
  }
  _exit(0);
}

}  // namespace

void spawn() {
  std::array<int, 2> ends{};
  const pid_t pid = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0 ? fork() : -1;
  if (pid < 0) throw std::system_error{errno, std::generic_category(), "cannot start the second process"};
  close(ends[pid == 0 ? 0 : 1]);
  if (pid == 0) serve(ends[1]);
  line().socket = ends[0];
  const timeval patience{.tv_sec = 20, .tv_usec = 0};
  setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
}

void send(const Parcel& parcel) {
  if (!write_to(line().socket, parcel)) throw std::runtime_error{"the second process has died"};
  ++line().unanswered;
}

Parcel finish() {
  Parcel answer;
  // A case that failed may have left an answer behind.
  for (; line().unanswered != 0; --line().unanswered) {
    if (!read_from(line().socket, answer)) throw std::runtime_error{"the second process has died, or hangs"};
  }
  if (answer.open == nullptr) throw std::runtime_error{std::string{"in the second process: "} + answer.bytes.data()};
  return answer;
}

}  // namespace weft::bench::child

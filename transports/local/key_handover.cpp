// Passing a key over a Unix socket, between processes of one user only.
#include "transports/local/key_handover.hpp"

#include <weft/result.hpp>

#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "engine/support/own_sockets.hpp"
#include "engine/support/text.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::detail::local {
namespace {

struct KeyParcel {
  std::uint64_t token;
  SharedKey key;
};

/// The peer gives only a number, so it cannot lead this side to another program's socket.
std::string socket_of(const KeyBoxName& name) { return concat("weft-", name.socket_number); }

bool is_own_user(Credentials other) {
  const auto [pid, uid] = other;
  if (uid != ::geteuid() || uid != nobody) return uid == ::geteuid();
  // A user namespace shows every user that it does not map as nobody. The right to signal goes by who they really are.
  const bool maps_everybody = read_file("/proc/self/uid_map", kib).value_or("").find("4294967295") != std::string::npos;
  return maps_everybody || (pid > 0 && ::kill(pid, 0) == 0);
}

}  // namespace

bool HandedKey::went_to_own_user() const {
  if (!awaiting_receipt) return true;
  SharedKey returned{};
  const Received receipt = receive_message(awaiting_receipt.get(), std::as_writable_bytes(std::span{&returned, 1}));
  // The content counts too, since a process of this user could be led to write something to the socket.
  return receipt.size == sizeof returned && returned == key && is_own_user(receipt.sender);
}

std::optional<HandedKey> hand_key_over(const KeyBoxName& name, const std::string& directory) {
  Result<Fd> socket = attempt([&] { return connect_unix(concat("@", socket_of(name))); });
  if (!socket && !directory.empty()) socket = attempt([&] { return connect_unix(directory + "/" + socket_of(name)); });
  if (!socket) make_event_fd();  // Throws if the cause is a full table of descriptors, which no secret would mend.
  if (!socket) return std::nullopt;
  const std::optional<Credentials> owner = identify_peer(socket->get());
  if (owner && !is_own_user(*owner)) return std::nullopt;
  const KeyParcel parcel{name.token, random_value<SharedKey>()};
  if (!send_message(socket->get(), bytes_of(parcel))) throw_system_error("pass a key over the Unix socket");
  return HandedKey{parcel.key, owner ? Fd{} : std::move(*socket)};
}

KeyBox::KeyBox(const std::string& directory) : abstract_(listen_unix(concat("@", socket_of(name)))) {
  if (directory.empty()) return;
  std::string path = directory + "/" + socket_of(name);
  // A folder that cannot be written is of no use to shm either, which says so.
  if (attempt([&] { in_directory_ = listen_unix(path); })) path_ = std::move(path);
}

KeyBox::~KeyBox() {
  if (!path_.empty()) ::unlink(path_.c_str());
}

std::optional<KeyBox::Delivery> KeyBox::collect() const {
  for (const Fd* listener : {&abstract_, &in_directory_}) {
    for (int tries = 0; *listener && tries <= listen_backlog; ++tries) {
      const Fd socket = accept_own_socket(listener->get());
      if (!socket && errno == EAGAIN) break;
      if (!socket) throw_system_error("accept on the Unix socket");
      const std::optional<Credentials> known = identify_peer(socket.get());
      if (known && !is_own_user(*known)) continue;
      KeyParcel parcel{};
      const Received received = receive_message(socket.get(), std::as_writable_bytes(std::span{&parcel, 1}));
      if (received.size != sizeof parcel || parcel.token != name.token) continue;
      const bool is_from_own_user = known || is_own_user(received.sender);
      if (!known && is_from_own_user) send_message(socket.get(), bytes_of(parcel.key));
      return Delivery{parcel.key, listener == &abstract_, is_from_own_user};
    }
  }
  return std::nullopt;
}

}  // namespace weft::detail::local

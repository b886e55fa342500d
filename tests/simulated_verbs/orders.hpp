// What the stand-in for libibverbs and the fabric's process say to each other.
//
// Each open device has a socket, on which every order gets one answer. Completions come through shared memory. So the
// fabric never waits for a process, which may be stopped at any point.
#pragma once

#include <infiniband/verbs.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <span>
#include <variant>

#include "control.hpp"

namespace weft::simulated_verbs {

/// In the private mount namespace of one run.
inline constexpr sockaddr_un fabric_address{AF_UNIX, "/sys/class/infiniband_verbs/fabric"};
inline constexpr unsigned max_pieces = 8, max_inline = 128, max_batch = 128, max_reads = 16;

/// A work request of either queue.
struct Request {
  std::uint64_t id = 0;
  std::uint64_t sequence = 0;  ///< Counts the requests of its send queue from 1.
  ibv_wr_opcode opcode = IBV_WR_SEND;
  unsigned flags = 0;
  std::uint32_t immediate = 0;
  std::uint32_t rkey = 0;  ///< Also the one to bind or to invalidate.
  std::uint64_t address = 0;
  std::uint64_t operand = 0;
  std::uint64_t swap = 0;
  std::uint64_t size = 0;
  std::uint32_t bound_lkey = 0;
  unsigned bound_access = 0;
  unsigned piece_count = 0;
  union {
    std::array<ibv_sge, max_pieces> pieces{};
    std::array<std::byte, max_inline> bytes;
  };
};

struct Completion {
  ibv_wc entry;
  std::uint64_t pair;      ///< The library's own object. 0 once that is destroyed.
  std::uint64_t sequence;  ///< 0 for a receive.
};

/// The entries follow it.
struct CompletionRing {
  std::atomic<std::uint64_t> written;
  std::atomic<std::uint64_t> taken;
  std::atomic<bool> is_armed;
  std::uint64_t size;

  static std::size_t bytes_for(std::uint64_t entries) { return sizeof(CompletionRing) + entries * sizeof(Completion); }
  Completion& operator[](std::uint64_t index) { return reinterpret_cast<Completion*>(this + 1)[index % size]; }
};

namespace order {

struct GetFabric {};  ///< A `Fabric` follows the answer.
struct SetFabric {};  ///< One follows the order.
struct Reset {};
struct GetUsage {};
struct FlushGpuWrites {};
/// Comes with the eventfd that counts the device's events.
struct Open {
  unsigned card;
};
/// The answer has the event's type, and its queue pair or 0.
struct TakeEvent {};
/// Comes with the dma-buf, for GPU memory. `address` is then the offset in it.
struct Register {
  std::uint32_t domain;
  unsigned access;
  std::uint64_t address, size, iova, pin_limit;
  bool is_data_direct;
};
struct MakeWindow {
  std::uint32_t domain;
};
struct DropKey {
  std::uint32_t key;
};
/// Comes with the ring's file.
struct MakeCompletions {};
/// Comes with the pipe that takes `cookie` for each event.
struct SetChannel {
  std::uint32_t completions;
  std::uint64_t cookie;
};
struct MakeReceives {
  std::uint32_t depth;
};
struct MakePair {
  std::uint32_t domain, sends_to, receives_to, shared_receives;
  ibv_qp_cap capacity;
  std::uint64_t cookie;
};
struct Modify {
  std::uint32_t pair;
  int mask;
  ibv_qp_attr attributes;
};
struct SetEce {
  std::uint32_t pair, options;
};
/// A queue of any kind.
struct Destroy {
  std::uint32_t handle;
};
/// `Request`s follow it.
struct Post {
  std::uint32_t handle;
  bool is_send;
};

}  // namespace order

using Order = std::variant<order::GetFabric, order::SetFabric, order::Reset, order::GetUsage, order::FlushGpuWrites,
                           order::Open, order::TakeEvent, order::Register, order::MakeWindow, order::DropKey,
                           order::MakeCompletions, order::SetChannel, order::MakeReceives, order::MakePair,
                           order::Modify, order::SetEce, order::Destroy, order::Post>;
static_assert(std::is_trivially_copyable_v<Order>);

struct Answer {
  int error = 0;
  std::uint32_t handle = 0;
  std::uint32_t value = 0;
};

/// One packet of the socket: a head, more bytes, and perhaps a descriptor.
class Packet {
 public:
  template <class Head>
  Packet(Head& head, const void* rest, std::size_t size)
      : parts_{{{&head, sizeof head}, {const_cast<void*>(rest), size}}} {
    header_.msg_iov = parts_.data();
    header_.msg_iovlen = parts_.size();
    header_.msg_control = control_.data();
  }
  Packet(const Packet&) = delete;

  bool send(int socket, int file = -1) {
    if (file >= 0) {
      header_.msg_controllen = control_.size();
      *CMSG_FIRSTHDR(&header_) = {CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
      std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header_)), &file, sizeof file);
    }
    while (::sendmsg(socket, &header_, MSG_NOSIGNAL) < 0) {
      if (errno != EINTR) return false;
    }
    return true;
  }

  /// Returns how many bytes followed the head, or less than 0 if the other end has gone.
  ssize_t receive(int socket, int& file) {
    header_.msg_controllen = control_.size();
    ssize_t size = -1;
    while ((size = ::recvmsg(socket, &header_, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {
    }
    file = -1;
    if (size > 0 && header_.msg_controllen != 0) std::memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(&header_)), sizeof file);
    return size - static_cast<ssize_t>(parts_[0].iov_len);
  }

 private:
  std::array<iovec, 2> parts_;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
  msghdr header_{};
};

/// InfiniBand has one GID. Ethernet has a link-local one and one for IPv4, each for RoCE v1 and then v2.
inline unsigned gid_count(const Card& card) { return card.is_ethernet ? 4 : 1; }
inline ibv_gid gid_of(const Card& card, unsigned number, unsigned index) {
  if (index < 2)
    return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0xff, 0xfe, 0, 0, static_cast<std::uint8_t>(number + 1)}};
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, card.ip[0], card.ip[1], card.ip[2], card.ip[3]}};
}

}  // namespace weft::simulated_verbs

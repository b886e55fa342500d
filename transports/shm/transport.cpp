// The shm transport: what this machine allows of it, and how two ends find out whether process_vm_readv works.
#include "transports/shm/transport.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "engine/support/text.hpp"
#include "transports/local/link_negotiation.hpp"
#include "transports/net/message.hpp"
#include "transports/shm/shm_lane.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail::shm {
namespace {

std::vector<std::string> pull_outlook(const Config& config) {
  if (config.shm_copy == ShmCopyChoice::ring) return {"heap memory goes through the ring (WEFT_SHM_COPY)"};
  int from = 0;
  int to = 0;
  const iovec local{&to, sizeof to};
  const iovec remote{&from, sizeof from};
  if (::process_vm_readv(::getpid(), &local, 1, &remote, 1, 0) < 0) {
    return {concat("heap memory goes through the ring: process_vm_readv fails (", system_message(errno), ")"),
            "fix: allow that call in the seccomp profile, or use memory from Context::allocate"};
  }
  const std::string scope = first_line("/proc/sys/kernel/yama/ptrace_scope");
  if (scope.empty() || scope == "0")
    return {"heap memory goes by process_vm_readv or through the ring, whichever costs less"};
  return {concat("heap memory may have to go through the ring: kernel.yama.ptrace_scope is ", scope),
          "fix: `sysctl kernel.yama.ptrace_scope=0`, or use memory from Context::allocate"};
}

/// Makes what a connection would, and drops it again.
TransportSurvey survey_shm(const Config& config) {
  const Result<void> memory = attempt([] {
    const Fd file = make_memory_file("weft-survey", sizeof(shm::Layout));
    Mapping::of_file(file.get(), Mapping::Rights::read_write);
  });
  if (!memory) {
    return {false, {memory.message(), "fix: let the sandbox allow memfd_create, and raise `ulimit -f`, `-n` and `-v`"}};
  }
  const Result<void> listener = attempt([&] {
    const local::UnixListener trial{{concat("weft-survey-", random_value<std::uint64_t>()), config.shm_directory}};
  });
  if (!listener) {
    return {false,
            {listener.message(),
             config.shm_directory.empty()
                 ? "fix: let the sandbox allow AF_UNIX sockets"
                 : "fix: set WEFT_SHM_DIRECTORY to a short path that this user may write to, or unset it"}};
  }
  TransportSurvey survey{
      true,
      {concat("reaches this user's processes on this host that share the network namespace",
              config.shm_directory.empty() ? ", or a folder in WEFT_SHM_DIRECTORY" : " or " + config.shm_directory),
       "memory from Context::allocate is mapped by the peer, and copied once"}};
  for (std::string& line : pull_outlook(config)) survey.details.push_back(std::move(line));
  return survey;
}

class ShmNegotiation final : public local::LinkNegotiation {
 public:
  ShmNegotiation(const Environment& environment, const PeerInfo& peer)
      : LinkNegotiation(environment, peer, sizeof(Layout)) {}

  HandshakeSection confirm(const HandshakeSection& answer) override {
    LinkNegotiation::confirm(answer);
    return probe_pull();
  }
  HandshakeSection complete(const HandshakeSection& confirmation) override {
    LinkNegotiation::complete(confirmation);
    finish(confirmation);
    return probe_pull();
  }
  void finish(const HandshakeSection& completion) override { no_pull_there_ = completion.as<PullFailure>().text(); }

  [[nodiscard]] std::vector<Fallback> fallbacks() const override {
    std::vector<Fallback> all;
    for (const auto& [side, reason] : {std::pair{"here", no_pull_here_}, std::pair{"at the peer", no_pull_there_}}) {
      if (copy_choice() == ShmCopyChoice::ring || reason.empty() || reason == ring_by_choice) continue;
      // The ring is no slower than process_vm_readv, so it is a fallback to refuse only if pull was asked for.
      all.push_back({concat("process_vm_readv fails ", side, " (", reason, "), so heap memory goes through the ring"),
                     copy_choice() == ShmCopyChoice::pull});
    }
    return all;
  }

  std::unique_ptr<Lane> make_lane(std::unique_ptr<Lane> /*tcp*/) override {
    // A process can make a read of its memory wait for ever, so an end pulls only from a peer that it trusts.
    const PullRights pull{no_pull_here_.empty() && link().trusts_peer(), no_pull_there_.empty() &&
                                                                             link().is_trusted_by_peer() &&
                                                                             copy_choice() != ShmCopyChoice::ring};
    return shm::make_lane(environment_, std::make_shared<RingLink>(std::move(link())), pull);
  }

 private:
  /// Why the sender cannot call process_vm_readv on the receiver, or empty if it can.
  using PullFailure = WireText<320>;
  static constexpr std::string_view ring_by_choice = "WEFT_SHM_COPY is ring";

  [[nodiscard]] ShmCopyChoice copy_choice() const noexcept { return environment_.config.shm_copy; }
  HandshakeSection probe_pull() {
    no_pull_here_ =
        copy_choice() == ShmCopyChoice::ring ? std::string{ring_by_choice} : link().probe_pull(peer_.context);
    return HandshakeSection::of(PullFailure{no_pull_here_});
  }

  std::string no_pull_here_;
  std::string no_pull_there_;
};

class ShmTransport final : public Transport {
 public:
  ShmTransport() noexcept : Transport({.name = "shm", .role = Role::standalone, .is_host_local = true}) {}

  [[nodiscard]] TransportSurvey survey(const Config& config, const HintTable& /*hints*/) const override {
    return survey_shm(config);
  }
  [[nodiscard]] std::unique_ptr<Negotiation> negotiate(const Environment& environment,
                                                       const PeerInfo& peer) const override {
    return std::make_unique<ShmNegotiation>(environment, peer);
  }
};

}  // namespace

std::unique_ptr<Transport> make_transport() { return std::make_unique<ShmTransport>(); }

}  // namespace weft::detail::shm

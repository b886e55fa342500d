// The tripwire is a page without access rights, and a fault handler that stops the process before it restores them.
#include "processes/tripwire.hpp"

#include "support/pattern.hpp"

#include <sys/mman.h>
#include <unistd.h>
#if __has_include(<sys/rseq.h>)
#include <sys/rseq.h>
#endif

#include <atomic>
#include <csignal>
#include <system_error>

namespace weft::test {
namespace {

std::atomic<std::byte*> wire{nullptr};
std::atomic<std::size_t> wire_size{0};

void on_fault(int /*signal*/) {
  std::raise(SIGSTOP);
  ::mprotect(wire, wire_size, PROT_READ | PROT_WRITE);
}

}  // namespace

std::span<std::byte> lay_tripwire(std::size_t size, std::uint64_t seed) {
  const std::span<std::byte> bytes = map_pattern(size, seed);
  lay_tripwire_in(bytes);
  return bytes;
}

std::span<std::byte> map_pattern(std::size_t size, std::uint64_t seed) {
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  const std::span bytes{static_cast<std::byte*>(start), size};
  fill(bytes, seed);
  return bytes;
}

void lay_tripwire_in(std::span<std::byte> bytes) {
  // A page past the half, so that it lies inside a chunk and not at its start.
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  lay_tripwire_over(bytes.subspan((bytes.size() / 2 / page + 1) * page, page));
}

void lay_tripwire_over(std::span<std::byte> pages) {
  struct sigaction action{};
  action.sa_handler = on_fault;
  action.sa_flags = SA_RESETHAND;  // A second fault is a real one.
  ::sigaction(SIGSEGV, &action, nullptr);
  wire = pages.data();
  wire_size = pages.size();
  ::mprotect(pages.data(), pages.size(), PROT_NONE);
}

bool has_rseq() {
#if defined(__x86_64__) && __has_include(<sys/rseq.h>)
  return __rseq_size != 0;
#else
  return false;
#endif
}

}  // namespace weft::test

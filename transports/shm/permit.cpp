// The restartable sequences behind a `Permit`. Each body keeps its progress in registers, so it can be entered again at
// any point.
#include "transports/shm/permit.hpp"

#include <sys/syscall.h>

#include <cerrno>

#ifdef __x86_64__

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): glibc defines these from 2.35 on.
extern "C" {
[[gnu::weak]] extern const std::ptrdiff_t __rseq_offset;
[[gnu::weak]] extern const unsigned __rseq_size;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace weft::detail::shm {
namespace {

/// A running thread copies at most this much after its permit has ended.
constexpr std::size_t bytes_per_check = 64 * kib;

}  // namespace

// Label 9 is the kernel's `struct rseq_cs`: the sequence runs from 1 to 2, and restarts at 8, which has to follow
// glibc's signature. Afterwards `ran` is 0 if the permit did not hold. The permit's members are reached through one
// register, since a system call leaves few.
#define WEFT_IF_PERMITTED(body)                                                                   \
  ".pushsection .data.rel.ro.weft_rseq, \"aw?\"\n .balign 32\n"                                   \
  "9: .long 0, 0\n .quad 1f, 2f - 1f, 8f\n .popsection\n"                                         \
  "jmp 8f\n .byte 0x0f, 0xb9, 0x3d\n .long 0x53053053\n"                                          \
  "8: leaq 9b(%%rip), %[ran]\n movq %[ran], %%fs:8(%[area])\n"                                    \
  "1: movq (%[permit]), %[ran]\n movl (%[ran]), %k[ran]\n cmpl 16(%[permit]), %k[ran]\n jne 3f\n" \
  "movq 8(%[permit]), %[ran]\n cmpb $0, (%[ran])\n jne 3f\n" body                                 \
  "\n2: jmp 4f\n 3: xorl %k[ran], %k[ran]\n 4: movq $0, %%fs:8(%[area])\n"
#define WEFT_PERMIT_OUTPUTS [ran] "=&r"(ran)
#define WEFT_PERMIT_INPUTS [permit] "r"(this), [area] "r"(__rseq_offset)
#define WEFT_COPY_LINES(store)                                                                                      \
  asm volatile(WEFT_IF_PERMITTED("cmpq %[size], %[at]\n jae 2f\n"                                                   \
                                 "5: vmovdqu (%[from], %[at]), %%ymm0\n vmovdqu 32(%[from], %[at]), %%ymm1\n" store \
                                 " %%ymm0, (%[to], %[at])\n" store " %%ymm1, 32(%[to], %[at])\n"                    \
                                 "addq $64, %[at]\n cmpq %[size], %[at]\n jb 5b") "vzeroupper"                      \
               : WEFT_PERMIT_OUTPUTS, [at] "+&r"(at)                                                                \
               : WEFT_PERMIT_INPUTS, [to] "r"(to), [from] "r"(from), [size] "r"(size)                               \
               : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",    \
                 "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
#define WEFT_APPLY(instruction)                                             \
  asm volatile(WEFT_IF_PERMITTED(instruction " %[operand], (%[word])")      \
               : WEFT_PERMIT_OUTPUTS, [operand] "+&r"(operand), "+&a"(seen) \
               : WEFT_PERMIT_INPUTS, [word] "r"(word)                       \
               : "memory", "cc")

bool can_restart() noexcept {
  if (&__rseq_size == nullptr || __rseq_size == 0) return false;
  int cpu = 0;  // The `cpu_id` of the thread's `struct rseq`, which is negative if that is not registered.
  asm volatile("movl %%fs:4(%1), %0" : "=r"(cpu) : "r"(__rseq_offset));
  return cpu >= 0;
}

template <bool IsStreaming>
[[gnu::always_inline]] inline bool Permit::copy_lines(std::byte* to, const std::byte* from,
                                                      std::size_t size) const noexcept {
  std::uintptr_t ran = 0;
  std::size_t at = 0;
  if constexpr (IsStreaming) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    WEFT_COPY_LINES("vmovntdq");
  } else {
    WEFT_COPY_LINES("vmovdqu");
  }
  return ran != 0;
}

[[gnu::always_inline]] inline bool Permit::copy_piece(std::byte* to, const std::byte* from, std::size_t size,
                                                      bool is_streaming) const noexcept {
  std::uintptr_t ran = 0;
  if (size >= 8 && size <= 16) {
    asm volatile(WEFT_IF_PERMITTED("movq (%[from]), %%xmm0\n movq -8(%[from], %[size]), %%xmm1\n"
                                   "movq %%xmm0, (%[to])\n movq %%xmm1, -8(%[to], %[size])")
                 : WEFT_PERMIT_OUTPUTS
                 : WEFT_PERMIT_INPUTS, [to] "r"(to), [from] "r"(from), [size] "r"(size)
                 : "memory", "cc", "xmm0", "xmm1");
    return ran != 0;
  }
  is_streaming = is_streaming && suits_streaming(to, size);
  if (size < cache_line || (!is_streaming && suits_string_copy(to, from, size)) || !__builtin_cpu_supports("avx2")) {
    asm volatile(WEFT_IF_PERMITTED("rep movsb")
                 : WEFT_PERMIT_OUTPUTS, "+&D"(to), "+&S"(from), "+&c"(size)
                 : WEFT_PERMIT_INPUTS
                 : "memory", "cc");
    return ran != 0;
  }
  // The ends are whole lines too, which overlap the body.
  const std::size_t head = size >= kib ? -reinterpret_cast<std::uintptr_t>(to) % cache_line : 0;
  const std::size_t body = (size - head) / cache_line * cache_line;
  const std::size_t last = size - cache_line;
  return (head == 0 || copy_lines<false>(to, from, cache_line)) &&
         (is_streaming ? copy_lines<true>(to + head, from + head, body)
                       : copy_lines<false>(to + head, from + head, body)) &&
         (head + body == size || copy_lines<false>(to + last, from + last, cache_line));
}

bool Permit::copy(std::byte* to, const std::byte* from, std::size_t size, bool is_streaming) const noexcept {
  static_assert(offsetof(Permit, word_) == 0 && offsetof(Permit, is_closed_) == 8 && offsetof(Permit, expected_) == 16);
  for (std::size_t done = 0;; done += bytes_per_check) {
    if (!copy_piece(to + done, from + done, std::min(size - done, bytes_per_check), is_streaming)) return false;
    if (size - done <= bytes_per_check) return true;
  }
}

bool Permit::apply(std::byte* word, const AtomicRequest& request, std::uint64_t& before) const noexcept {
  std::uintptr_t ran = 0;
  std::uint64_t operand = request.operand;
  std::uint64_t seen = request.expected;
  // The instruction is the sequence's last, so it is never made twice.
  if (request.kind == AtomicKind::add) WEFT_APPLY("lock xaddq");
  if (request.kind == AtomicKind::swap) WEFT_APPLY("xchgq");
  if (request.kind == AtomicKind::compare_swap) WEFT_APPLY("lock cmpxchgq");
  before = request.kind == AtomicKind::compare_swap ? seen : operand;
  return ran != 0;
}

long Permit::pull(int process, std::span<const iovec> local, std::span<const iovec> remote) const noexcept {
  std::uintptr_t ran = 0;
  long result = SYS_process_vm_readv;
  const std::array<std::uintptr_t, 5> arguments{static_cast<std::uintptr_t>(process),
                                                reinterpret_cast<std::uintptr_t>(local.data()), local.size(),
                                                reinterpret_cast<std::uintptr_t>(remote.data()), remote.size()};
  // A sequence may end with a system call, since the kernel then finds the thread beyond it.
  asm volatile(WEFT_IF_PERMITTED("movq (%[all]), %%rdi\n movq 8(%[all]), %%rsi\n movq 16(%[all]), %%rdx\n"
                                 "movq 24(%[all]), %%r10\n movq 32(%[all]), %%r8\n xorl %%r9d, %%r9d\n syscall")
               : WEFT_PERMIT_OUTPUTS, "+&a"(result)
               : WEFT_PERMIT_INPUTS, [all] "r"(arguments.data())
               : "memory", "cc", "rdi", "rsi", "rdx", "rcx", "r8", "r9", "r10", "r11");
  return ran != 0 ? result : -ECANCELED;
}

}  // namespace weft::detail::shm

#else

namespace weft::detail::shm {

bool can_restart() noexcept { return false; }
bool Permit::copy(std::byte*, const std::byte*, std::size_t, bool) const noexcept { return false; }
bool Permit::apply(std::byte*, const AtomicRequest&, std::uint64_t&) const noexcept { return false; }
long Permit::pull(int, std::span<const iovec>, std::span<const iovec>) const noexcept { return -ENOSYS; }

}  // namespace weft::detail::shm

#endif

// Registrations and windows, with the calls of libmlx5 for Data Direct.
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "library/device.hpp"

namespace weft::simulated_verbs {
namespace {

std::uint64_t pin_limit() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> rights{};
  rlimit limit{};
  ::syscall(SYS_capget, &header, rights.data());
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return (rights[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 ? UINT64_MAX : limit.rlim_cur;
}

/// As pinning does, it makes every page present, and fails on one that lacks the rights.
bool fault_in(std::uint64_t address, std::uint64_t size, unsigned access) {
  const bool is_written = (access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0;
  const std::uint64_t before = address % static_cast<std::uint64_t>(::getpagesize());
  return ::madvise(reinterpret_cast<void*>(address - before), before + size,
                   is_written ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

/// There is no nvidia-peermem, even where the simulated CUDA driver lets the processor touch GPU memory.
bool is_on_gpu(std::uint64_t address) {
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* ask = driver != nullptr ? ::dlsym(driver, "simulated_cuda_is_on_gpu") : nullptr;
  return ask != nullptr && reinterpret_cast<bool (*)(std::uint64_t)>(ask)(address);
}

ibv_mr* register_memory(ibv_pd* domain, std::uint64_t address, std::size_t size, std::uint64_t iova, unsigned access,
                        int dma_buf = -1, bool is_data_direct = false) {
  COUNT_CALL("ibv_reg_mr");
  if (dma_buf < 0 && is_on_gpu(address)) return refuse(EFAULT);
  Device& device = Device::of(domain->context);
  const Card card = device.card();
  const bool pins = (access & IBV_ACCESS_ON_DEMAND) == 0;
  std::this_thread::sleep_for(card.registration_time);
  while (pins && size >= card.holds_registrations_from && size >= device.card().holds_registrations_from)
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  const Answer made = device.line.ask(
      order::Register{domain->handle, access, address, size, iova, pin_limit(), is_data_direct}, dma_buf);
  if (made.error != 0) return refuse(made.error);
  auto* region = new ibv_mr{domain->context, domain,     reinterpret_cast<void*>(address), size, made.handle,
                            made.handle,     made.handle};
  if (dma_buf >= 0 || !pins || !card.touches_pages || fault_in(address, size, access)) return region;
  ibv_dereg_mr(region);
  return refuse(EFAULT);
}

int advise_mr(ibv_pd* /*domain*/, ibv_advise_mr_advice advice, std::uint32_t /*flags*/, ibv_sge* pieces,
              std::uint32_t count) {
  COUNT_CALL("ibv_advise_mr");
  const unsigned access = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0;
  for (const ibv_sge& piece : std::span{pieces, count}) {
    if (is_on_gpu(piece.addr) || !fault_in(piece.addr, piece.length, access)) return EFAULT;
  }
  return 0;
}

int drop_key(auto* object) {
  const int error = Device::of(object->context).line.ask(order::DropKey{object->handle}).error;
  if (error == 0) delete object;
  return error;
}

ibv_mw* alloc_mw(ibv_pd* domain, ibv_mw_type type) {
  COUNT_CALL("ibv_alloc_mw");
  if (type != IBV_MW_TYPE_2) return refuse(EOPNOTSUPP);
  const Answer made = Device::of(domain->context).line.ask(order::MakeWindow{domain->handle});
  return made.error != 0 ? refuse(made.error) : new ibv_mw{domain->context, domain, made.handle, made.handle, type};
}

int dealloc_mw(ibv_mw* window) {
  COUNT_CALL("ibv_dealloc_mw");
  return drop_key(window);
}

}  // namespace

void add_key_calls(Device& device) {
  device.advise_mr = advise_mr;
  device.context.ops.alloc_mw = alloc_mw;
  device.context.ops.dealloc_mw = dealloc_mw;
}

extern "C" {

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, std::size_t size, std::uint64_t iova, unsigned access) {
  return register_memory(domain, reinterpret_cast<std::uintptr_t>(address), size, iova, access);
}

ibv_mr*(ibv_reg_mr)(ibv_pd * domain, void* address, std::size_t size, int access) {
  return ibv_reg_mr_iova2(domain, address, size, reinterpret_cast<std::uintptr_t>(address), access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, std::uint64_t offset, std::size_t size, std::uint64_t iova, int file,
                          int access) {
  return file < 0 ? refuse(EBADF) : register_memory(domain, offset, size, iova, access, file);
}

int ibv_dereg_mr(ibv_mr* region) {
  COUNT_CALL(__func__);
  return drop_key(region);
}

bool mlx5dv_is_supported(ibv_device* /*device*/) { return true; }

int mlx5dv_get_data_direct_sysfs_path(ibv_context* context, char* path, std::size_t room) {
  Device& device = Device::of(context);
  if (!device.card().has_data_direct) return ENODEV;
  const int size = std::snprintf(path, room, "/devices/pci0009:00/0009:00:00.0/0009:%02x:00.0", device.number + 1);
  return static_cast<std::size_t>(size) < room ? 0 : ENOSPC;
}

ibv_mr* mlx5dv_reg_dmabuf_mr(ibv_pd* domain, std::uint64_t offset, std::size_t size, std::uint64_t iova, int file,
                             int access, int mlx5_access) {
  return file < 0 ? refuse(EBADF) : register_memory(domain, offset, size, iova, access, file, mlx5_access == 1);
}

}  // extern "C"

}  // namespace weft::simulated_verbs

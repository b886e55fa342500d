// Only the driver can tell whether the kernels load, so they are tried, on one GPU of each architecture.
#include <cstdlib>
#include <map>

#include "device/cuda/device.hpp"
#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::cuda {
namespace {

struct Gpu {
  CUdevice handle = 0;
  std::string name;
  int architecture = 0;  // Such as 90.
  bool has_context = false;
};

std::vector<Gpu> list_gpus() {
  require_driver();
  check(driver().cuInit(0), "start CUDA");
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) Error{Errc::gpu_failure, "the CUDA driver sees no GPU"}.raise();
  std::vector<Gpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Gpu& gpu = gpus.emplace_back();
    std::array<char, 128> name{};
    unsigned flags = 0;
    int is_active = 0;
    check(driver().cuDeviceGet(&gpu.handle, ordinal), "find a GPU");
    check(driver().cuDeviceGetName(name.data(), name.size() - 1, gpu.handle), "name a GPU");
    driver().cuDevicePrimaryCtxGetState(gpu.handle, &flags, &is_active);
    gpu.name = concat("GPU ", ordinal, ": ", name.data());
    gpu.architecture = 10 * attribute_of(gpu.handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                       attribute_of(gpu.handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpu.has_context = is_active != 0;
  }
  return gpus;
}

/// It leaves no context behind on a GPU that the program does not use.
Error try_kernels(CUdevice gpu) {
  CUcontext context = nullptr;
  if (const CUresult result = driver().cuDevicePrimaryCtxRetain(&context, gpu); result != CUDA_SUCCESS)
    return failure_of(result, "open the GPU's primary context");
  const Result<void> loaded = attempt([&] {
    const InContext in{context};
    driver().cuModuleUnload(KernelSet::load(gpu).module);
  });
  driver().cuDevicePrimaryCtxRelease(gpu);
  return loaded.failure();
}

/// A GPU that is full, or taken by another process, says nothing about the next of its architecture.
Error why_unusable(std::vector<Gpu> gpus, int architecture) {
  std::ranges::partition(gpus, &Gpu::has_context);
  Error failure;
  for (const Gpu& gpu : gpus) {
    if (gpu.architecture != architecture) continue;
    failure = try_kernels(gpu.handle);
    if (!failure) break;
  }
  return failure;
}

std::string way_to_a_gpu() {
  if (!why_no_driver().empty())
    return "fix: install NVIDIA's driver for CUDA 12 or newer. A container needs `--gpus all`";
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"))  // NOLINT(concurrency-mt-unsafe): Weft sets none.
    return concat("fix: unset CUDA_VISIBLE_DEVICES, which is \"", visible, "\", and see that `nvidia-smi` lists a GPU");
  return "fix: see that `nvidia-smi` lists a GPU, and that this user may open /dev/nvidia*";
}

}  // namespace

TransportSurvey survey_gpus() {
  const Result<std::vector<Gpu>> gpus = attempt(list_gpus);
  if (!gpus) return {false, {gpus.message(), way_to_a_gpu()}};

  static constinit std::mutex mutex;
  auto* const proven = &made_once([] { return std::map<int, bool>{}; });
  const std::scoped_lock lock{mutex};
  std::map<int, Error> failures;
  TransportSurvey found;
  for (const Gpu& gpu : *gpus) {
    bool& loads = (*proven)[gpu.architecture];
    Error& failure = failures[gpu.architecture];
    if (!loads && !failure) failure = why_unusable(*gpus, gpu.architecture);
    loads = !failure;
    found.is_usable |= loads;
    found.details.push_back(loads ? gpu.name : concat(gpu.name, " is not usable: ", failure.message()));
  }
  if (found.is_usable) {
    found.details.emplace_back(
        "a peer on this host maps this side's GPU memory. For other peers it goes by verbs, or is staged");
  } else {
    found.details.emplace_back(
        "fix: see that the GPU has free memory, and update the driver or build Weft with this GPU's architecture in "
        "WEFT_CUDA_ARCHITECTURES");
  }
  return found;
}

}  // namespace weft::detail::cuda

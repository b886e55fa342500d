// CUDA answers for the GPUs that it shows to this process. NVML, which comes with the driver, sees them all.
#include "device/cuda/device.hpp"

#include "engine/support/fork.hpp"

#include <dlfcn.h>

namespace weft::detail::cuda {
namespace {

/// The few calls that are needed, declared here because not every toolkit package has nvml.h. 0 is success.
class Nvml {
 public:
  Nvml() noexcept {
    void* library = ::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return;
    const auto init = reinterpret_cast<int (*)()>(::dlsym(library, "nvmlInit_v2"));
    if (init == nullptr || init() != 0) return;
    find_ = reinterpret_cast<decltype(find_)>(::dlsym(library, "nvmlDeviceGetHandleByUUID"));
    status_ = reinterpret_cast<decltype(status_)>(::dlsym(library, "nvmlDeviceGetP2PStatus"));
  }

  [[nodiscard]] bool has_atomics(const CUuuid& from, const CUuuid& to) const {
    constexpr int atomics = 3, supported = 0;  // NVML_P2P_CAPS_INDEX_ATOMICS and NVML_P2P_STATUS_OK.
    void* first = nullptr;
    void* second = nullptr;
    int status = -1;
    return find_ != nullptr && status_ != nullptr && find_(name_of(from).c_str(), &first) == 0 &&
           find_(name_of(to).c_str(), &second) == 0 && status_(first, second, atomics, &status) == 0 &&
           status == supported;
  }

 private:
  static std::string name_of(const CUuuid& gpu) {
    constexpr std::string_view digits = "0123456789abcdef";
    std::string name = "GPU";
    for (std::size_t index = 0; index < sizeof gpu.bytes; ++index) {
      if (index == 0 || (index >= 4 && index <= 10 && index % 2 == 0)) name += '-';
      const auto byte = static_cast<unsigned char>(gpu.bytes[index]);
      name += {digits[byte / 16], digits[byte % 16]};
    }
    return name;
  }

  int (*find_)(const char* uuid, void** device) = nullptr;
  int (*status_)(void* from, void* to, int capability, int* status) = nullptr;
};

}  // namespace

bool Device::has_atomics_to(const CUuuid& gpu) const {
  if (is_same(uuid_, gpu)) return true;
  CUdevice other = 0;
  for (int ordinal = 0; driver().cuDeviceGet(&other, ordinal) == CUDA_SUCCESS; ++ordinal) {
    if (CUuuid its{}; driver().cuDeviceGetUuid(&its, other) != CUDA_SUCCESS || !is_same(its, gpu)) continue;
    int is_native = 0;
    driver().cuDeviceGetP2PAttribute(&is_native, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, device_, other);
    return is_native != 0;
  }
  return made_once([] { return Nvml{}; }).has_atomics(uuid_, gpu);
}

}  // namespace weft::detail::cuda

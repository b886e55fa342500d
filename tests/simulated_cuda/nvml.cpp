// The few calls of NVML that Weft makes. Like the real one, it sees the GPUs that CUDA hides from the process.
#include <array>
#include <string_view>

namespace {

constexpr int success = 0, invalid_argument = 2, not_found = 6;
std::array<std::string_view, 2> gpus{"GPU-61616161-6161-6161-6161-616161616161",
                                     "GPU-62626262-6262-6262-6262-626262626262"};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): they are NVML's names.
extern "C" int nvmlInit_v2() { return success; }

extern "C" int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  for (std::string_view& gpu : gpus) {
    *device = &gpu;
    if (gpu == uuid) return success;
  }
  return not_found;
}

extern "C" int nvmlDeviceGetP2PStatus(void* from, void* to, int /*capability*/, int* status) {
  *status = success;
  return from != to ? success : invalid_argument;
}
// NOLINTEND(readability-identifier-naming)

// Loading the driver.
#include "device/cuda/driver.hpp"

#include <dlfcn.h>

#include "engine/support/text.hpp"

namespace weft::detail::cuda {
namespace {

/// The signatures that `Driver` declares have not changed since this version, so older drivers serve too.
constexpr int interface_version = 12000;

constinit Driver functions{};

std::string load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    return concat("there is no CUDA driver (", ::dlerror(), ")");  // NOLINT(concurrency-mt-unsafe)
  const auto find = reinterpret_cast<decltype(&::cuGetProcAddress)>(::dlsym(library, "cuGetProcAddress_v2"));
  if (find == nullptr) return "the CUDA driver is older than CUDA 12";
  std::string missing;
  const auto resolve = [&]<class Function>(const char* name, Function& function, int version = interface_version) {
    void* address = nullptr;
    find(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    function = reinterpret_cast<Function>(address);
    return address != nullptr;
  };
#define WEFT_REQUIRE(name) \
  if (!resolve(#name, functions.name)) missing = "the CUDA driver lacks " #name;
#define WEFT_RESOLVE(name) resolve(#name, functions.name);
  WEFT_DRIVER_FUNCTIONS(WEFT_REQUIRE)
  WEFT_OPTIONAL_DRIVER_FUNCTIONS(WEFT_RESOLVE)
  resolve("cuCtxCreate", functions.create_context, 12050);
#undef WEFT_RESOLVE
#undef WEFT_REQUIRE
  return missing;
}

}  // namespace

const std::string& why_no_driver() {
  return made_once([] { return std::string{load()}; });
}

const Driver& driver() noexcept { return functions; }

Error failure_of(CUresult result, const char* what) {
  const char* name = nullptr;
  functions.cuGetErrorName(result, &name);
  return make_error(result == CUDA_ERROR_OUT_OF_MEMORY ? Errc::out_of_resources : Errc::gpu_failure, "cannot ", what,
                    ": ", name != nullptr ? name : concat("CUDA error ", static_cast<int>(result)));
}

}  // namespace weft::detail::cuda

// Finding the functions of libibverbs and libmlx5. Neither is ever unloaded.
#include "transports/verbs/library.hpp"

#include <dlfcn.h>

#include <array>
#include <climits>

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

template <class Function>
bool find_function(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(::dlsym(library, name));
  return function != nullptr;
}

/// Declared here, since the headers of the build may be older than the library that runs.
struct Mlx5 {
  static constexpr int data_direct_access = 1;

  Mlx5() {
    void* library = ::dlopen("libmlx5.so.1", RTLD_NOW | RTLD_LOCAL);
    is_complete = library != nullptr && find_function(library, "mlx5dv_is_supported", drives) &&
                  find_function(library, "mlx5dv_get_data_direct_sysfs_path", get_path) &&
                  find_function(library, "mlx5dv_reg_dmabuf_mr", register_dma_buf);
  }

  bool (*drives)(ibv_device*) = nullptr;
  int (*get_path)(ibv_context*, char*, std::size_t) = nullptr;
  ibv_mr* (*register_dma_buf)(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int, int) = nullptr;
  bool is_complete = false;
};

const Mlx5& mlx5() {
  static const Mlx5 found;
  return found;
}

std::string find_verbs() {
  void* library = ::dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread.
  if (library == nullptr) return concat("libibverbs cannot be loaded (", ::dlerror(), ")");
  const char* missing = nullptr;
#define WEFT_FIND_VERB(name) missing = find_function(library, #name, name) ? missing : #name;
  WEFT_VERBS_FUNCTIONS(WEFT_FIND_VERB)
#undef WEFT_FIND_VERB
  return missing == nullptr ? "" : concat("libibverbs is older than rdma-core 35: it has no ", missing);
}

}  // namespace

const std::string& load_library() {
  // A context may be made while the process exits.
  static const auto* const failure = new std::string{find_verbs()};
  return *failure;
}

std::string data_direct_path(ibv_context* device) {
  std::array<char, PATH_MAX> path{};
  const bool has_one =
      mlx5().is_complete && mlx5().drives(device->device) && mlx5().get_path(device, path.data(), path.size() - 1) == 0;
  return has_one ? path.data() : "";
}

ibv_mr* register_data_direct(ibv_pd* domain, std::size_t size, std::uint64_t address, int dma_buf, int access) {
  return mlx5().register_dma_buf(domain, 0, size, address, dma_buf, access, Mlx5::data_direct_access);
}

}  // namespace weft::detail::verbs

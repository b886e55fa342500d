// The calls to NVTX, which is all in its headers, and itself loads the library that a profiler names.
#include "engine/observe/profiler.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

#include "engine/support/fork.hpp"

namespace weft::detail {
namespace {

nvtxDomainHandle_t profiler_domain() noexcept {
  return made_once([] { return nvtxDomainCreateA("weft"); });
}

}  // namespace

bool is_profiled() noexcept {
  // NVTX cannot be asked. This variable is how profilers attach, and a set-user-id program must not heed it.
  const char* library = ::secure_getenv("NVTX_INJECTION64_PATH");
  if (library == nullptr || *library == '\0') return false;
  profiler_domain();  // That loads the profiler, which should not hold up the first operation.
  return true;
}

ProfilerRange::ProfilerRange(const std::string& name, std::uint64_t bytes) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof attributes;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name.c_str();
  attributes.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  attributes.payload.ullValue = bytes;
  id_ = nvtxDomainRangeStartEx(profiler_domain(), &attributes);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangeEnd(profiler_domain(), id_); }

}  // namespace weft::detail

#else

namespace weft::detail {

bool is_profiled() noexcept { return false; }
ProfilerRange::ProfilerRange(const std::string& /*name*/, std::uint64_t bytes) noexcept : id_(bytes) {}
ProfilerRange::~ProfilerRange() = default;

}  // namespace weft::detail

#endif

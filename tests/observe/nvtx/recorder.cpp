// A profiler that NVTX loads. It adds a line for each start and end of a range to the file in TEST_NVTX_LOG.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace {

std::atomic<nvtxRangeId_t> last_range{0};

template <class... Values>
void record(const char* format, Values... values) {
  const char* path =
      std::getenv("TEST_NVTX_LOG");  // NOLINT(concurrency-mt-unsafe): it is set before any worker starts.
  std::FILE* log = path != nullptr ? std::fopen(path, "ae") : nullptr;
  if (log == nullptr) return;
  std::fprintf(log, format, values...);
  std::fclose(log);
}

nvtxDomainHandle_t create_domain(const char* name) {
  return reinterpret_cast<nvtxDomainHandle_t>(const_cast<char*>(name));  // Weft's is a literal.
}

nvtxRangeId_t start_range(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  const nvtxRangeId_t id = ++last_range;
  record("start %" PRIu64 " %s: %s\n", id, reinterpret_cast<const char*>(domain), attributes->message.ascii);
  return id;
}

void end_range(nvtxDomainHandle_t /*domain*/, nvtxRangeId_t id) { record("end %" PRIu64 "\n", id); }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX looks for this name.
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_of) {
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS));
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &functions, &count) == 0) return 0;
  *functions[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *functions[NVTX_CBID_CORE2_DomainRangeStartEx] = reinterpret_cast<NvtxFunctionPointer>(start_range);
  *functions[NVTX_CBID_CORE2_DomainRangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end_range);
  return 1;
}

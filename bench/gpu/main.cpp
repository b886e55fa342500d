// weft_gpu_bench: each GPU figure beside its baseline, as Markdown tables. It takes Google Benchmark's flags.
// The groups for --benchmark_filter are pages, lists, memcpy, kernel, queue, channels, message and tcp.
#include <benchmark/benchmark.h>

#include <iostream>

#include "cases.hpp"
#include "gpu.hpp"
#include "support/child.hpp"

namespace weft::bench {
namespace {

/// The cases print the tables themselves. `--benchmark_out` still gets the library's own report.
struct Silent final : benchmark::BenchmarkReporter {
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& /*runs*/) override {}
};

int run_all() {
  child::spawn();
  int gpus = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&gpus); error != cudaSuccess) {
    std::cout << "skipped: there is no GPU: " << cudaGetErrorString(error) << '\n';
    return 0;
  }
  child::start([] { Gpu::get(); });
  Gpu::get();
  child::finish();
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, 0), "asking for the GPU's name");
  std::cout << card.name << ". Medians, from call to completion; at a ratio above 1, Weft is ahead.\n";

  add_page_cases();
  add_kernel_put_cases();
  add_queue_cases();
  add_message_cases();
  Silent reporter;
  const bool has_matched = benchmark::RunSpecifiedBenchmarks(&reporter) != 0;
  return finish_report() && has_matched ? 0 : 1;
}

}  // namespace
}  // namespace weft::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  return benchmark::ReportUnrecognizedArguments(argc, argv) ? 1 : weft::bench::run_all();
} catch (const std::exception& error) {
  std::cerr << "weft_gpu_bench: " << error.what() << '\n';
  return 1;
}

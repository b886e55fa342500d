// The host's part is the set-up. In a round it only launches kernels.
#include "rank.hpp"

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <string>

namespace moe {
namespace {

/// Kernels that wait must leave room for those that they wait for. So the ranks on a GPU split its SMs between them,
/// and leave a few to Weft, whose own kernels deliver what comes through a queue.
unsigned blocks_for_each(int gpu, unsigned ranks_on_gpu) {
  constexpr int spare_sms = 4;
  int sms = 0;
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, gpu), "counting the SMs");
  const int blocks = (sms - spare_sms) / static_cast<int>(ranks_on_gpu);
  if (blocks < 1) throw std::runtime_error{"the GPU has " + std::to_string(sms) + " SMs. Use fewer ranks"};
  return static_cast<unsigned>(blocks);
}

}  // namespace

void check(cudaError_t error, const char* doing) {
  if (error != cudaSuccess) throw std::runtime_error{std::string{doing} + ": " + cudaGetErrorString(error)};
}

Rank::Rank(unsigned rank, unsigned ranks, unsigned gpus)
    : gpu_(static_cast<int>(rank % gpus)), blocks_(blocks_for_each(gpu_, (ranks + gpus - 1) / gpus)) {
  use_gpu();
  check(load_kernels(), "loading the kernels");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  stream_.reset(stream);
  check(cudaMalloc(&job_.memory, sizeof(Memory)), "allocating GPU memory");
  memory_.reset(job_.memory);
  check(cudaMallocHost(&job_.failure, sizeof *job_.failure), "allocating pinned memory");
  failure_.reset(job_.failure);
  *job_.failure = weft::device::Status::ok;
  job_.rank = rank;
  job_.ranks = ranks;

  check(cudaMemsetAsync(job_.memory, 0, sizeof(Memory), stream), "clearing GPU memory");
  finish();
  region_ = context_.register_memory({job_.memory, sizeof(Memory)});
}

void Rank::connect(Rank& other) {
  add_peer(worker_.connect(other.listener_.address()).get());
  other.add_peer(other.listener_.accept().get());
}

void Rank::add_peer(weft::Endpoint peer) {
  peer.send(weft::Tag{job_.rank}, region_.key()).get();
  peers_.push_back(std::move(peer));
}

void Rank::prepare() {
  std::vector<weft::Element> elements;
  elements.reserve(job_.ranks);
  for (unsigned rank = 0; rank < job_.ranks; ++rank) {
    elements.emplace_back(region_, rank == job_.rank
                                       ? context_.import_key(region_.key())
                                       : context_.import_key(worker_.receive(weft::Tag{rank}).get().bytes));
  }
  list_ = weft::make_device_list(worker_, elements).get();
  counters_ =
      weft::make_device_counters(worker_, region_.slice(offsetof(Memory, counters), sizeof(Memory::counters))).get();
  job_.list = list_.handle();
  job_.counters = counters_.handle();
}

void Rank::load(const Batch& batch) {
  use_gpu();
  ++job_.round;
  Memory& memory = *job_.memory;
  check(cudaMemcpyAsync(memory.input, batch.input.data(), sizeof memory.input, cudaMemcpyDefault, stream_.get()),
        "uploading the tokens");
  check(cudaMemcpyAsync(memory.scores, batch.scores.data(), sizeof memory.scores, cudaMemcpyDefault, stream_.get()),
        "uploading the scores");
  check(cudaMemsetAsync(memory.output, 0xff, sizeof memory.output, stream_.get()), "poisoning the output");
}

void Rank::start(Step step) {
  use_gpu();
  check(launch(step, job_, blocks_, stream_.get()), "launching a kernel");
}

void Rank::finish() const {
  check(cudaStreamSynchronize(stream_.get()), "running a kernel");
  if (*job_.failure == weft::device::Status::ok) return;
  const weft::Result<void> flushed = list_.flush().timeout(std::chrono::seconds{1}).result();
  throw std::runtime_error{"a kernel of rank " + std::to_string(job_.rank) + " got the status \"" +
                           weft::device::name(*job_.failure) + '"' +
                           (flushed ? "" : ". " + std::string{flushed.message()})};
}

std::vector<Bf16> Rank::output() const {
  use_gpu();
  std::vector<Bf16> values(std::size_t{tokens_per_rank} * hidden_size);
  check(cudaMemcpy(values.data(), job_.memory->output, sizeof(Memory::output), cudaMemcpyDefault),
        "reading the output");
  return values;
}

void Rank::use_gpu() const { check(cudaSetDevice(gpu_), "choosing the GPU"); }

}  // namespace moe

// The manual's examples that need nvcc. They are compiled, and not run: tests/gpu and tests/kernels run such calls.
#include <weft/cuda.hpp>
#include <weft/device.hpp>

namespace weft::test {

#include <gpus/kernels_that_start_transfers.inc>

__global__ void fill(void* /*cache*/) {}

Future<> put_pages(const Context& context, const Worker& worker, Endpoint peer, const RemotePageTable& theirs,
                   Indices filled, Indices wanted, std::uint64_t request, std::size_t size, unsigned blocks,
                   unsigned threads, cudaStream_t stream) {
#include <gpus/top.inc>
}

__global__ void attend(void* /*cache*/) {}

void read_layer(const Endpoint& peer, const PageTable& mine, const RemotePageTable& theirs, Indices layer, void* cache,
                unsigned blocks, unsigned threads, cudaStream_t stream) {
#include <gpus/streams_that_wait.inc>
}

Future<> launch(const Worker& worker, Slice tokens, RemoteSlice their_tokens, RemoteSlice their_counter, Slice counter,
                std::uint64_t size, unsigned blocks, device::Status* status, cudaStream_t stream) {
#include <gpus/kernels_that_start_transfers_2.inc>
}

}  // namespace weft::test

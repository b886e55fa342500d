// What `weft perf --help` says after the flags.
#pragma once

namespace weft::apps::perf {

inline constexpr const char* manual = R"(
The client tells the server the test, so a server needs only -p, -c and --bind.
On one machine: weft perf --local -c 0,1 -t tag_lat, or from kernel to kernel: weft perf --local -t put_lat -a cuda

What is measured:
  The clock starts when the buffers are written and the warm-up has finished at the target. It stops when the
    last byte is visible there: after a flush for puts, and after the server's word for messages.
  A _lat test times each iteration. Its latency is half a round trip, and both directions count towards its
    rates. Other tests give the time per operation, and a percentile of up to 16384 means of short batches.
  A _bw test or ucp_add keeps as many operations in flight as make 1 MiB, but 32 to 256. Others keep one.
  All operations share one source and one target buffer, so small sizes stay in the cache. Heap memory is
    page-aligned, and asks for huge pages from 2 MiB. A handler does not copy a payload below 32 KiB.
  Figures are summed over the pairs of -T, from the first start to the last end. Each further pair uses a port
    that the server picks. Threaded, a pair needs four cores for ucp_am tests, whose posting threads -c does not pin.
  A sweep runs 100000 iterations, or as many as move 1 GiB.
  --verify gives every iteration its own content, and every operation in flight its own buffer, in about 64 MiB.
    Its figures include the checking, so do not quote them.

Unlike in ucx_perftest 1.22:
  More than 32 operations may be in flight, because a put or an atomic counts until the peer has answered.
  ucp_add fetches the value. The target of ucp_put_lat waits for a signal, and does not poll the buffer.
  A receive names its source, so that the peer's death ends the wait.
  A list is scattered on both sides, and is for puts and reads only.
  A stream of put_multi or put_partial ends with a flush, and moves no counter.

On a GPU:
  -m cuda takes cudaMalloc memory on the first GPU of CUDA_VISIBLE_DEVICES. For ucp_get the first kind is the
    reader's. Between GPUs a list of equal elements goes as page tables. With a GPU target, ucp_put_lat signals
    with a note, and active messages land through a claim.
  -n is 10000 for streams and 2000 otherwise, but no more than moves 1 GiB. A sweep takes a tenth. Mapped memory
    takes a gigabyte in a millisecond, so raise -n for a figure to quote.

From a kernel (-a cuda:0,cuda:1 names the client's GPU and the server's):
  Each thread, warp, block or grid that -L names is a poster, and an iteration is one operation by each.
  A test makes the call in its name. The plain put tests call put_single, or put_multi for a list, and ucp_add
    calls counter_inc. In a _lat test each put moves a counter, for which the peer's poster waits.
  -T is by default one block of 1 thread, 32 for a warp, or 256 for a block or grid, and at most 1024:65535.
    put_multi may have 4096 posters. A grid must fit on the GPU at once, and in a _lat test in a third of it.
  A poster has -O operations in flight (32), in at most 32 whole windows of -F. Only a window's last post takes
    a request and sets no_delay.
  -n is also lowered to 32 MiB a thread, 100000 elements a poster and about 4 million in all. For a _lat test it
    is 10000 with --local, and otherwise 500. A sweep ends at 1 MiB, or at 256 MiB for all posters.
  The time includes the launch and a flush. Rates count every poster, and the percentile is of the first poster's
    means over about 150 us. The launching thread polls, whatever -E says.
  Kernels of two processes take turns on one GPU, so --local runs a _lat test in one process. For the same
    reason, measure the queues with -m cuda,host.

Output, in microseconds, MiB a second and messages a second, where a list is one message:
  -v has the columns iterations, 50.0_percentile_lat, avg_lat, overall_lat, avg_bw, overall_bw, avg_mr and
    overall_mr, after size in a sweep. avg covers the time since the line before, and at the end the whole run.
  --json says what was run in test, size, elements, iterations, warm_up, window, pairs, mode, wait, memory and
    verified, and what carried most of the bytes in protocol and route (with -a, the call, and mapped or queued).
    Its figures are percentile, percentile_latency_us, latency_us, mib_per_s and messages_per_s. A GPU adds
    source_memory and target_memory, and -a adds level, threads, blocks, posters, flow_control, channel_choice,
    seed and channels.)";

}  // namespace weft::apps::perf

find_package(benchmark REQUIRED)

# Each file would spend longer on the headers than on itself. The microbenchmarks go without, since it changes what is
# inlined into their loops.
function(weft_in_one_batch target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()

add_library(weft_bench_support STATIC support/child.cpp support/cpus.cpp support/figures.cpp support/payload.cpp)
target_include_directories(weft_bench_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(weft_bench_support PUBLIC cxx_std_20)
weft_in_one_batch(weft_bench_support)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft_bench ${sources})
target_link_libraries(weft_bench PRIVATE weft_bench_support weft::weft weft_internals benchmark::benchmark_main)
if(CMAKE_BUILD_TYPE STREQUAL Debug)
  weft_in_one_batch(weft_bench)
endif()

file(GLOB scale_sources CONFIGURE_DEPENDS scale/*.cpp)
add_executable(weft_scale_bench ${scale_sources})
target_link_libraries(weft_scale_bench PRIVATE weft_bench_support weft::weft)
weft_in_one_batch(weft_scale_bench)

file(GLOB threads_sources CONFIGURE_DEPENDS threads/*.cpp)
add_executable(weft_threads_bench ${threads_sources})
target_link_libraries(weft_threads_bench PRIVATE weft_bench_support weft::weft)
weft_in_one_batch(weft_threads_bench)

add_executable(weft_encrypted_bench encrypted/main.cpp encrypted/openssl_stream.cpp)
target_link_libraries(weft_encrypted_bench PRIVATE weft_bench_support weft::weft OpenSSL::SSL)
weft_in_one_batch(weft_encrypted_bench)

file(GLOB limits_sources CONFIGURE_DEPENDS limits/*.cpp)
add_executable(weft_limits ${limits_sources})
target_link_libraries(weft_limits PRIVATE weft_bench_support benchmark::benchmark)
weft_in_one_batch(weft_limits)

add_library(weft_gather MODULE caches/gather.cpp)
set_target_properties(weft_gather PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(WEFT_CUDA_PROGRAMS)
  file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cpp)
  add_executable(weft_gpu_bench ${gpu_sources} gpu/kernels.cu)
  target_link_libraries(weft_gpu_bench PRIVATE weft_bench_support weft::weft benchmark::benchmark CUDA::cudart_static)
  weft_in_one_batch(weft_gpu_bench)
endif()

if(WEFT_VERBS AND NOT WEFT_SANITIZE)
  file(GLOB rdma_sources CONFIGURE_DEPENDS rdma/*.cpp)
  add_executable(weft_rdma_bench ${rdma_sources})
  target_link_libraries(weft_rdma_bench PRIVATE weft::weft)
  weft_in_one_batch(weft_rdma_bench)
endif()

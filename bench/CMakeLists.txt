find_package(benchmark REQUIRED)

# Each file would spend longer on the headers than on itself. The microbenchmarks go without, since it changes what is
# inlined into their loops.
function(weft_in_one_batch target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(weft_bench_support STATIC ${support_sources})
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

add_executable(weft_link_bench link/main.cpp link/relay.cpp)
target_link_libraries(weft_link_bench PRIVATE weft_bench_support weft::weft)
weft_in_one_batch(weft_link_bench)

add_executable(weft_selection_bench selection/main.cpp)
target_link_libraries(weft_selection_bench PRIVATE weft_bench_support weft::weft)

file(GLOB limits_sources CONFIGURE_DEPENDS limits/*.cpp)
add_executable(weft_limits ${limits_sources})
target_link_libraries(weft_limits PRIVATE weft_bench_support benchmark::benchmark)
weft_in_one_batch(weft_limits)

set(WEFT_UCX "" CACHE PATH "An installation of UCX, for weft_service_bench to compare with")
file(GLOB service_sources CONFIGURE_DEPENDS service/*.cpp)
add_executable(weft_service_bench ${service_sources})
target_link_libraries(weft_service_bench PRIVATE weft_bench_support weft::weft)
weft_in_one_batch(weft_service_bench)
if(WEFT_UCX)
  set_source_files_properties(service/ucx.cpp PROPERTIES COMPILE_DEFINITIONS WEFT_BENCH_UCX
                              COMPILE_OPTIONS "-isystem;${WEFT_UCX}/include")
  # As one flag, or CMake would warn that this folder has a libibverbs too, which the benchmark does not use.
  target_link_libraries(weft_service_bench PRIVATE
                        -Wl,${WEFT_UCX}/lib/libucp.so,${WEFT_UCX}/lib/libucs.so,-rpath,${WEFT_UCX}/lib)
endif()
if(WEFT_BUILD_TESTS)
  # These judge no speed, and so go by the output and not by the exit status.
  function(weft_service_test name expected)
    add_test(NAME bench.service_${name} COMMAND weft_service_bench --short --rounds 1 --run-ms 1 --pool-mib 16 ${ARGN})
    set_tests_properties(bench.service_${name} PROPERTIES PASS_REGULAR_EXPRESSION ${expected} TIMEOUT 180 RUN_SERIAL TRUE
                         SKIP_REGULAR_EXPRESSION "no veth link can be made here")
  endfunction()
  weft_service_test(runs_on_shm "shm . scattered pages" shm inline threaded limit memcpy)
  weft_service_test(runs_on_veth "veth . scattered pages" veth inline limit)
  weft_service_test(notices_a_damaged_message "a payload is wrong" tcp mixed inline --damage)
  weft_service_test(notices_a_damaged_read "a payload is wrong" shm reads inline --damage)
endif()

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
  target_link_libraries(weft_rdma_bench PRIVATE weft::weft ${CMAKE_DL_LIBS})
  target_include_directories(weft_rdma_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  weft_in_one_batch(weft_rdma_bench)
endif()

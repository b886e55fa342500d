# The libFuzzer targets, in Clang's tree for AddressSanitizer. tools/fuzz searches with them. ctest replays their
# seeds, which include the inputs that have found faults: a search takes another course on each machine, whatever its seed.

# Only a search needs to see inside the library, which then takes longer to build and to run.
option(WEFT_FUZZ_COVERAGE "Build the library with the fuzzers' hooks" OFF)
set(coverage -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
if(WEFT_FUZZ_COVERAGE)
  foreach(room engine transports actors device)
    target_compile_options(weft_${room} PRIVATE ${coverage})
  endforeach()
endif()

add_library(weft_fuzz_entry OBJECT entry.cpp)
target_include_directories(weft_fuzz_entry PUBLIC ..)
target_compile_options(weft_fuzz_entry PRIVATE ${coverage}) # libFuzzer refuses a program that has no hooks at all.
target_link_libraries(weft_fuzz_entry PUBLIC weft_engine weft_internals)
target_link_options(weft_fuzz_entry INTERFACE -fsanitize=fuzzer)
add_custom_target(weft_fuzzers)

function(weft_fuzzer name)
  set(target weft_fuzz_${name})
  add_executable(${target} ${name}.cpp)
  target_link_libraries(${target} PRIVATE weft_fuzz_entry ${ARGN})
  add_dependencies(weft_fuzzers ${target})
  set(folder ${PROJECT_BINARY_DIR}/fuzz/${name}-test)
  add_test(NAME fuzz.${name} COMMAND ${target} --seeds-under=${folder} -runs=0 -timeout=120
                                     -artifact_prefix=${folder}/ ${folder}/seeds)
  set_tests_properties(fuzz.${name} PROPERTIES TIMEOUT 300)
endfunction()

weft_fuzzer(frames weft::weft)
target_sources(weft_fuzz_frames PRIVATE ../wire/mock_peer.cpp)
weft_fuzzer(handshake weft::weft)
weft_fuzzer(key)
weft_fuzzer(metadata weft::weft)
weft_fuzzer(table weft::weft)
weft_fuzzer(verbs weft_transports)
target_compile_options(weft_fuzz_verbs PRIVATE ${coverage}) # Its parsers are headers.
weft_fuzzer(settings weft_transports)
if(WEFT_CUDA)
  weft_fuzzer(cuda_ipc weft::weft weft_cuda_headers ${CMAKE_DL_LIBS})
  target_compile_options(weft_fuzz_cuda_ipc PRIVATE ${coverage}) # The importer is a header.
  target_compile_definitions(weft_fuzz_cuda_ipc PRIVATE WEFT_SIMULATED_CUDA="$<TARGET_FILE:weft_simulated_cuda>")
  add_dependencies(weft_fuzz_cuda_ipc weft_simulated_cuda)
endif()

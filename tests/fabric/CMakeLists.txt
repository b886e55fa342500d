# The fabric lane, through the public API. ctest runs it on libfabric's double, and `./run test-fabric` on libfabric too.

add_library(weft_simulated_libfabric MODULE double/libfabric.cpp)
target_include_directories(weft_simulated_libfabric SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
target_compile_options(weft_simulated_libfabric PRIVATE -O0)
target_link_options(weft_simulated_libfabric PRIVATE LINKER:-soname,libfabric.so.1)
set_target_properties(weft_simulated_libfabric PROPERTIES OUTPUT_NAME fabric SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated_libfabric)
add_dependencies(weft_conformance_tests weft_simulated_libfabric)

function(weft_on_double name provider program filter)
  add_test(NAME fabric.${name} COMMAND ${program} --gtest_brief=1 --gtest_filter=${filter})
  set(changes LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_libfabric>
              WEFT_FABRIC_PROVIDER=set:${provider} ${ARGN})
  set_tests_properties(fabric.${name} PROPERTIES TIMEOUT 180 FAIL_REGULAR_EXPRESSION SKIPPED
                       ENVIRONMENT_MODIFICATION "${changes}")
endfunction()

if(WEFT_SANITIZE)
  weft_on_double(conformance efa weft_conformance_tests */fabric WEFT_MAX_RAILS=set:2)
  return()
endif()

add_executable(weft_fabric_tests bad_peer_test.cpp choice_test.cpp counts_test.cpp imports_test.cpp operations_test.cpp
               rails_test.cpp ../processes/child.cpp ../processes/party.cpp ../processes/main.cpp)
target_link_libraries(weft_fabric_tests PRIVATE weft_test_support weft_internals ${CMAKE_DL_LIBS})
target_include_directories(weft_fabric_tests SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
target_compile_options(weft_fabric_tests PRIVATE -O0)
add_library(weft_fabric_opener MODULE double/opener.cpp)
target_link_options(weft_fabric_opener PRIVATE LINKER:-z,relro,-z,now)
add_library(weft_fabric_plugin MODULE double/plugin.cpp)
target_include_directories(weft_fabric_plugin PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/engine/include)
target_compile_features(weft_fabric_plugin PRIVATE cxx_std_20)
target_compile_options(weft_fabric_plugin PRIVATE -O0 -fvisibility=hidden)
target_compile_definitions(weft_fabric_tests PRIVATE OPENER_LIBRARY="$<TARGET_FILE:weft_fabric_opener>"
                                                     PLUGIN_LIBRARY="$<TARGET_FILE:weft_fabric_plugin>")
add_dependencies(weft_fabric_tests weft_fabric_opener weft_fabric_plugin weft_simulated_libfabric)
add_test(NAME fabric.no_card COMMAND weft_fabric_tests --gtest_filter=FabricChoice.*)
weft_on_double(efa efa weft_fabric_tests -*Gpu*:*WithoutACard*)
weft_on_double(cxi cxi weft_fabric_tests *PinsARegion*:*DoesNotClose*:*Registration*)
weft_on_double(conformance cxi weft_conformance_tests */fabric)

if(WEFT_CUDA)
  target_sources(weft_fabric_tests PRIVATE gpu_test.cpp ../gpu/support/allocation.cpp ../gpu/support/cuda.cpp)
  target_link_libraries(weft_fabric_tests PRIVATE weft_cuda_headers)
  add_dependencies(weft_fabric_tests weft_simulated_cuda)
  weft_on_double(gpu efa weft_fabric_tests *Gpu* LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>
                 CUDA_VISIBLE_DEVICES=unset: SIMULATED_CUDA_RDMA=set:1 SIMULATED_CUDA_OPEN=set:1)
endif()

# The weft command and the examples. They see the public API alone.
find_package(CLI11 2.1 CONFIG REQUIRED)

# All of the command but its main file and the small subcommands, so that tests can call the parts.
file(GLOB part_sources CONFIGURE_DEPENDS common/*.cpp perf/*.cpp)
add_library(weft_command_parts STATIC ${part_sources})
target_include_directories(weft_command_parts PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(weft_command_parts PUBLIC weft::weft PRIVATE ${CMAKE_DL_LIBS})
if(WEFT_CUDA_PROGRAMS)
  target_sources(weft_command_parts PRIVATE perf/cuda/gpu.cu)
  target_link_libraries(weft_command_parts PRIVATE CUDA::cudart_static)
  add_subdirectory(moe)
else()
  target_sources(weft_command_parts PRIVATE perf/cuda/absent.cpp)
endif()

# The samples, which are subcommands. As one file they compile several times faster.
file(GLOB sample_sources CONFIGURE_DEPENDS block/*.cpp check/*.cpp cp/*.cpp kv/*.cpp)
add_library(weft_samples STATIC ${sample_sources})
set_target_properties(weft_samples PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(weft_samples PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
# kv and perf call the CUDA driver without its header, and so with plain integers and pointers for its types.
foreach(target weft_samples weft_command_parts)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-fno-sanitize=function>)
endforeach()
target_link_libraries(weft_samples PUBLIC weft_command_parts PRIVATE Boost::headers ${CMAKE_DL_LIBS})

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft ${command_sources})
target_link_libraries(weft PRIVATE weft_command_parts weft_samples CLI11::CLI11)
# As one file it compiles several times faster. That changes what is inlined, so a build that measures goes without.
if(WEFT_SANITIZE OR (WEFT_BATCHES AND CMAKE_BUILD_TYPE STREQUAL Debug))
  set_target_properties(weft weft_command_parts PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

add_executable(weft_hello examples/hello.cpp)
target_link_libraries(weft_hello PRIVATE weft::weft)

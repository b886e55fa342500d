# The Python package's extension module. pip builds this through scikit-build-core, with Weft linked in statically.
cmake_minimum_required(VERSION 3.25)
project(weft_python LANGUAGES CXX)

set(WEFT_PREFIX "" CACHE PATH "Link the Weft that is installed here, in place of compiling this checkout's")
option(WEFT_WERROR "Treat warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
if(WEFT_PREFIX)
  find_package(weft CONFIG REQUIRED PATHS ${WEFT_PREFIX} NO_DEFAULT_PATH)
else()
  add_subdirectory(../.. weft EXCLUDE_FROM_ALL)
endif()

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
# NOMINSIZE: for speed, not for size.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE weft::static)
target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${WEFT_WERROR}>:-Werror>
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
# Another copy of Weft in the process must not be mixed up with this one.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
# Each file would spend longer on the headers than on itself.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_SCAN_FOR_MODULES OFF)
install(TARGETS _native LIBRARY DESTINATION weft)

# What every build needs. A failure names the package to install, since pip shows these messages to people who never
# asked for CMake.

function(weft_lacks what debian red_hat conda)
  message(FATAL_ERROR "Weft needs ${what}. Install one of these, and try again:\n"
                      "  Debian or Ubuntu:  ${debian}\n  RHEL or Fedora:    ${red_hat}\n  conda-forge:       ${conda}\n")
endfunction()

function(weft_lacks_compiler detail)
  weft_lacks("a compiler for C++20, such as GCC 12 or newer, and ${detail}" "g++, or on Ubuntu 22.04 g++-12 with CXX=g++-12"
             "gcc-c++, or on RHEL 9 gcc-toolset-14-gcc-c++ under `scl enable gcc-toolset-14`" gxx)
endfunction()

# Before project(), which would fail without saying what to install.
function(weft_require_some_compiler)
  set(names c++ g++ clang++)
  if(CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE OR DEFINED ENV{CMAKE_TOOLCHAIN_FILE})
    return()
  elseif("$ENV{CXX}" MATCHES "[^ ]+")
    set(names ${CMAKE_MATCH_0})
  endif()
  find_program(compiler NAMES ${names} NO_CACHE)
  if(NOT compiler)
    list(GET names 0 name)
    weft_lacks_compiler("there is no ${name}")
  endif()
endfunction()

macro(weft_require_compiler)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
    weft_lacks_compiler("${CMAKE_CXX_COMPILER} is GCC ${CMAKE_CXX_COMPILER_VERSION}")
  endif()
endmacro()

macro(weft_require_boost)
  find_package(Boost 1.81 CONFIG QUIET)
  if(NOT Boost_FOUND)
    weft_lacks("the headers of Boost 1.81 or newer" "libboost-dev, or on Debian 12 libboost1.81-dev (Ubuntu 22.04 has none)"
               "boost-devel (RHEL 9 has none)" "libboost-devel, with its prefix in CMAKE_PREFIX_PATH")
  endif()
endmacro()

macro(weft_require_openssl)
  find_package(OpenSSL 3.0 QUIET)
  if(NOT OpenSSL_FOUND)
    weft_lacks("the headers of OpenSSL 3.0 or newer" libssl-dev openssl-devel "openssl, with its prefix in CMAKE_PREFIX_PATH")
  endif()
endmacro()

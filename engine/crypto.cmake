# OpenSSL's libcrypto, which proves a shared secret. Without it Weft still builds, and refuses the settings for one.
#
# Sets WEFT_OPENSSL, and links OpenSSL::Crypto if that is on.

set(WEFT_OPENSSL OFF)
if(WEFT_USE_OPENSSL)
  find_package(OpenSSL 1.1.1 QUIET COMPONENTS Crypto)
endif()

if(WEFT_USE_OPENSSL AND OpenSSL_FOUND)
  set(WEFT_OPENSSL ON)
  target_link_libraries(weft_engine PRIVATE OpenSSL::Crypto)
  set_property(SOURCE engine/support/hmac.cpp PROPERTY COMPILE_DEFINITIONS WEFT_HAS_LIBCRYPTO)
else()
  message(STATUS "Weft is built without support for WEFT_SECRET, which needs OpenSSL's libcrypto 1.1.1 or newer")
endif()

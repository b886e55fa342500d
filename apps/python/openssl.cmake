# Puts OpenSSL inside the module, so that it also imports on a machine that has none. Where the static libraries are
# missing, or need further libraries, the module links the shared ones.

option(WEFT_STATIC_OPENSSL "Link OpenSSL's static libraries, where they will do" ON)

weft_require_openssl()
cmake_path(REPLACE_FILENAME OPENSSL_SSL_LIBRARY libssl.a OUTPUT_VARIABLE static_ssl)
cmake_path(REPLACE_FILENAME OPENSSL_CRYPTO_LIBRARY libcrypto.a OUTPUT_VARIABLE static_crypto)

if(WEFT_STATIC_OPENSSL AND EXISTS ${static_ssl} AND EXISTS ${static_crypto})
  include(CheckCXXSourceCompiles)
  block()
    set(CMAKE_REQUIRED_INCLUDES ${OPENSSL_INCLUDE_DIR})
    set(CMAKE_REQUIRED_FLAGS -fPIC)
    set(CMAKE_REQUIRED_LINK_OPTIONS -shared LINKER:-z,defs)
    set(CMAKE_REQUIRED_LIBRARIES ${static_ssl} ${static_crypto} ${CMAKE_DL_LIBS} pthread)
    check_cxx_source_compiles("#include <openssl/ssl.h>\nint main() { return !SSL_CTX_new(TLS_method()); }" WEFT_OPENSSL_FITS)
  endblock()
endif()

if(WEFT_STATIC_OPENSSL AND WEFT_OPENSSL_FITS)
  set_property(TARGET OpenSSL::SSL PROPERTY IMPORTED_LOCATION ${static_ssl})
  set_property(TARGET OpenSSL::Crypto PROPERTY IMPORTED_LOCATION ${static_crypto})
  # An installed Weft looks here.
  set(weft_ssl_LIBRARY ${static_ssl})
  set(weft_crypto_LIBRARY ${static_crypto})
endif()

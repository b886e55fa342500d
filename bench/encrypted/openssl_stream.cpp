// Both ends spin on their sockets, as Weft's workers do.
#include "encrypted/openssl_stream.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "support/child.hpp"
#include "support/figures.hpp"
#include "support/payload.hpp"

namespace weft::bench {
namespace {

unsigned fill_key(SSL* /*ssl*/, const char* /*identity*/, unsigned char* key, unsigned /*room*/) {
  std::fill_n(key, 32, 1);
  return 32;
}

class TlsEnd {
 public:
  TlsEnd(int socket, bool is_client, bool is_batched) : socket_(socket) {
    constexpr long batch = 256 << 10;
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    BIO_socket_nbio(socket, 1);
    SSL* ssl = ssl_.get();
    SSL_set_min_proto_version(ssl, TLS1_3_VERSION);
    SSL_set_ciphersuites(ssl, "TLS_AES_128_GCM_SHA256");
    SSL_set_psk_server_callback(ssl, fill_key);
    SSL_set_psk_client_callback(ssl,
                                [](SSL* self, const char*, char* name, unsigned, unsigned char* key, unsigned room) {
                                  std::copy_n("bench", sizeof "bench", name);
                                  return fill_key(self, name, key, room);
                                });
    BIO* out = BIO_new_socket(socket, BIO_NOCLOSE);
    if (is_batched) {
      out = BIO_push(BIO_new(BIO_f_buffer()), out);
      BIO_set_write_buffer_size(out, batch);
      SSL_set_read_ahead(ssl, 1);
      SSL_set_default_read_buffer_len(ssl, batch);
    }
    SSL_set_bio(ssl, BIO_new_socket(socket, BIO_CLOSE), out);
    repeat([&] { return is_client ? SSL_connect(ssl) : SSL_accept(ssl); });
  }

  void write(std::span<const std::byte> bytes) const {
    repeat([&] { return SSL_write(ssl_.get(), bytes.data(), static_cast<int>(bytes.size())); });
    while (BIO_flush(SSL_get_wbio(ssl_.get())) != 1) spin_for(POLLOUT);
  }
  void read(std::span<std::byte> bytes) const {
    while (!bytes.empty())
      bytes = bytes.subspan(repeat([&] { return SSL_read(ssl_.get(), bytes.data(), static_cast<int>(bytes.size())); }));
  }

 private:
  void spin_for(short event) const {
    for (pollfd wanted{socket_, event, 0}; poll(&wanted, 1, 0) == 0;) {
    }
  }
  template <class Call>
  std::size_t repeat(const Call& call) const {
    for (;;) {
      const int result = call();
      if (result > 0) return static_cast<std::size_t>(result);
      const int wish = SSL_get_error(ssl_.get(), result);
      verify(wish == SSL_ERROR_WANT_READ || wish == SSL_ERROR_WANT_WRITE, "OpenSSL's stream");
      spin_for(wish == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT);
    }
  }

  int socket_;
  std::shared_ptr<SSL_CTX> context_{SSL_CTX_new(TLS_method()), SSL_CTX_free};
  std::shared_ptr<SSL> ssl_{SSL_new(context_.get()), SSL_free};
};

}  // namespace

double openssl_speed(bool is_batched) {
  constexpr std::size_t warm_up = 16;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  socklen_t size = sizeof address;
  auto* place = reinterpret_cast<sockaddr*>(&address);
  verify(bind(listener, place, size) == 0 && listen(listener, 1) == 0 && getsockname(listener, place, &size) == 0,
         "a listening socket");
  child::start([=] {
    const int dialled = socket(AF_INET, SOCK_STREAM, 0);
    verify(connect(dialled, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0, "a connection");
    const TlsEnd end{dialled, true, is_batched};
    const HeapMemory source{block_size, 1};
    for (const std::size_t count : {warm_up, blocks_in_a_round}) {
      std::byte request{};
      end.read({&request, 1});
      for (std::size_t i = 0; i < count; ++i) end.write(source.bytes());
    }
  });
  const TlsEnd end{accept(listener, nullptr, nullptr), false, is_batched};
  close(listener);
  const HeapMemory target{block_size, 0};
  double seconds = 0;
  for (const std::size_t count : {warm_up, blocks_in_a_round}) {
    write_pattern(target.bytes(), 0);
    seconds = seconds_of([&] {
      end.write(target.bytes().first(1));
      for (std::size_t i = 0; i < count; ++i) end.read(target.bytes());
    });
    verify_pattern(target.bytes(), 1);
  }
  child::finish();
  return blocks_in_a_round * block_size / seconds / 1e9;
}

}  // namespace weft::bench

// A library that opens a socket as libfabric's providers in software do.
#include <sys/socket.h>

extern "C" [[gnu::visibility("default")]] int open_socket() { return ::socket(AF_UNIX, SOCK_STREAM, 0); }

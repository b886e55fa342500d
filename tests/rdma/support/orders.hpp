// How the tests direct the second host: short texts over plain sockets, outside Weft.
// Each order has a connection of its own, so that it can take whichever link is up.
#pragma once

#include <functional>
#include <string>

namespace weft::test {

/// Waits some minutes for a client, and answers its orders until its process ends. What `obey` throws goes to it.
void serve_orders(const std::function<std::string(const std::string& order)>& obey);

/// Waits some minutes for the server at this IPv4 address, which then lives as long as this process.
void meet_server(const std::string& host);
/// That address, or nothing.
const std::string& server_host();
/// Sends an order to one of the server's addresses, and returns the answer. Throws if the order fails.
std::string give_order(const std::string& host, const std::string& order);

}  // namespace weft::test

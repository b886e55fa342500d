// All of Weft but the Asio adapter, which is <weft/asio.hpp>.
#pragma once

#include <weft/context.hpp>
#include <weft/endpoint.hpp>
#include <weft/message.hpp>
#include <weft/page_table.hpp>
#include <weft/when_all.hpp>
#include <weft/worker.hpp>

#include "qi/client.hpp"

#include "socket.hpp"
#include "wire.hpp"

namespace qi {
namespace {

Socket::Message await(Socket& socket, Seconds timeout) {
    auto message = socket.receive(timeout);
    if (!message) socket.fail("timed out");
    return *std::move(message);
}

// Nothing more is believed of a server that has sent something unreadable.
template <class Read>
auto read_or_close(Socket& socket, Read read) {
    try {
        return read();
    } catch (const ConnectionError& error) {
        socket.fail(error.what());
    }
}

}  // namespace

Connection::Connection(const Server& server, std::string_view subprotocol)
    : timeout_(server.timeout),
      socket_(Socket::open(server, subprotocol)),
      metadata_(wire::read_metadata(await(*socket_, timeout_).data)) {}

Connection::~Connection() = default;

void Connection::send(const std::string& message) {
    if (message.size() > metadata_.max_message_bytes) {
        throw Refused("the observation has " + std::to_string(message.size()) +
                      " bytes, and the server takes " + std::to_string(metadata_.max_message_bytes));
    }
    socket_->send(message, timeout_);
}

Chunk Client::infer(const Observation& observation) {
    send(wire::pack(observation));
    const auto reply = await(*socket_, timeout_);
    if (reply.is_text) throw Refused(reply.data);
    return read_or_close(*socket_, [&] { return wire::read_reply(reply.data, metadata_); });
}

void Stream::observe(std::uint64_t id, const Observation& observation, const ObserveOptions& options) {
    send(wire::pack_observe(id, observation, options));
}

void Stream::reset(std::optional<std::uint64_t> seed) { send(wire::pack_reset(seed)); }

std::optional<Answer> Stream::receive(Seconds wait) {
    const auto message = socket_->receive(wait);
    if (!message) return std::nullopt;
    return read_or_close(*socket_, [&] { return wire::read_answer(message->data, metadata_); });
}

}  // namespace qi

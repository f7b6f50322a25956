// The two protocols, message by message. These block and allocate, and each is for one thread at a time.
#pragma once

#include <chrono>
#include <memory>

#include "qi/messages.hpp"

namespace qi {

using Seconds = std::chrono::duration<double>;

struct Server {
    std::string url = "ws://127.0.0.1:8000";
    std::string api_key = "";
    // The certificates to trust for wss://, in place of the system's.
    std::string ca_file = "";
    // For connecting, for sending, and for the reply to `Client::infer`.
    Seconds timeout{10};
};

class Socket;

class Connection {
public:
    const Metadata& metadata() const { return metadata_; }

protected:
    Connection(const Server& server, std::string_view subprotocol);
    ~Connection();
    void send(const std::string& message);

    Seconds timeout_;
    std::unique_ptr<Socket> socket_;
    Metadata metadata_;
};

// Asks and waits. After a timeout it is closed, so that the late reply cannot pass for the next.
class Client : public Connection {
public:
    explicit Client(const Server& server) : Connection(server, "") {}
    Chunk infer(const Observation& observation);
};

class Stream : public Connection {
public:
    explicit Stream(const Server& server) : Connection(server, "qi.stream.v1") {}
    void observe(std::uint64_t id, const Observation& observation, const ObserveOptions& options = {});
    void reset(std::optional<std::uint64_t> seed = {});
    // Nothing, if no message came in that time. The stream stays open.
    std::optional<Answer> receive(Seconds wait);
};

}  // namespace qi

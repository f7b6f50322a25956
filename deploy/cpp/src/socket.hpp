// A WebSocket whose every wait has an end. Each method throws ConnectionError once it is lost.
#pragma once

#include "qi/client.hpp"

namespace qi {

class Socket {
public:
    struct Message {
        std::string data;
        bool is_text;
    };

    static std::unique_ptr<Socket> open(const Server& server, std::string_view subprotocol);
    virtual ~Socket() = default;

    virtual void send(const std::string& message, Seconds timeout) = 0;
    virtual std::optional<Message> receive(Seconds wait) = 0;

    // Closes it for good.
    [[noreturn]] void fail(const std::string& reason) {
        close();
        throw ConnectionError(url_ + ": " + reason);
    }

protected:
    explicit Socket(const std::string& url) : url_(url) {}

private:
    virtual void close() = 0;

    std::string url_;
};

}  // namespace qi

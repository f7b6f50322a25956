#include "socket.hpp"

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/beast/core.hpp>
#include <boost/beast/websocket.hpp>
#include <boost/beast/websocket/ssl.hpp>

namespace qi {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using Clock = std::chrono::steady_clock;
using Plain = asio::basic_stream_socket<asio::ip::tcp, asio::io_context::executor_type>;
using Secure = asio::ssl::stream<Plain>;

constexpr std::size_t kMaxMessageBytes = 16 << 20, kWriteBytes = 128 << 10;
constexpr Seconds kLongestWait{1e9};

bool is_printable(std::string_view text) {
    return std::all_of(text.begin(), text.end(), [](char c) { return c > ' ' && c <= '~'; });
}

struct Address {
    explicit Address(const std::string& url) : is_secure(url.rfind("wss://", 0) == 0) {
        const auto start = std::min<std::size_t>(url.size(), is_secure ? 6 : 5), end = url.find('/', start);
        authority = url.substr(start, end - start);
        path = end == url.npos ? "/" : url.substr(end);
        const auto colon = authority.find(':', authority.find(']') + 1);  // An IPv6 address is in brackets.
        host = authority.substr(0, colon);
        port = colon != url.npos ? authority.substr(colon + 1) : is_secure ? "443" : "80";
        if (host.size() > 2 && host.front() == '[' && host.back() == ']')
            host = host.substr(1, host.size() - 2);
        const bool has_port = !port.empty() && port.size() <= 5 &&
                              port.find_first_not_of("0123456789") == port.npos && std::stoi(port) <= 65535;
        if (!(is_secure || url.rfind("ws://", 0) == 0) || host.empty() || !has_port || !is_printable(url)) {
            throw std::invalid_argument("url: got " + url + ", expected ws://HOST:PORT or wss://HOST:PORT");
        }
    }

    bool is_secure;
    std::string authority, host, port, path;
};

// A completion handler that keeps the outcome.
struct Keep {
    template <class... Rest>
    void operator()(beast::error_code error, Rest&&...) const {
        *outcome = error;
    }
    std::optional<beast::error_code>* outcome;
};

template <class Layer>
class BeastSocket final : public Socket {
public:
    BeastSocket(const Server& server, const Address& address, std::string_view subprotocol)
        : Socket(server.url) {
        if constexpr (std::is_same_v<Layer, Secure>) {
            prepare_tls(server.ca_file, address.host);
        } else {
            stream_.emplace(io_.get_executor());
        }
        const auto deadline = after(server.timeout);
        auto& tcp = beast::get_lowest_layer(*stream_);
        beast::error_code error;
        const auto endpoints = asio::ip::tcp::resolver(io_).resolve(address.host, address.port, error);
        if (error) fail(error.message());
        asio::async_connect(tcp, endpoints, Keep{&done_});
        finish(deadline);
        tcp.set_option(asio::ip::tcp::no_delay(true), error);
        if constexpr (std::is_same_v<Layer, Secure>) {
            stream_->next_layer().async_handshake(Secure::client, Keep{&done_});
            finish(deadline);
        }
        upgrade(server.api_key, address, std::string(subprotocol), deadline);
    }

    void send(const std::string& message, Seconds timeout) override {
        require_open();
        stream_->async_write(asio::buffer(message), Keep{&done_});
        finish(after(timeout));
    }

    std::optional<Message> receive(Seconds wait) override {
        require_open();
        if (!std::exchange(is_reading_, true)) stream_->async_read(buffer_, Keep{&read_});
        if (!run(read_, after(wait))) return std::nullopt;
        is_reading_ = false;
        if (const auto error = *std::exchange(read_, std::nullopt)) fail(error.message());
        Message message{beast::buffers_to_string(buffer_.data()), stream_->got_text()};
        buffer_.clear();
        return message;
    }

private:
    // The loop never runs again, so an operation that is under way touches nothing more.
    void close() override {
        beast::error_code ignored;
        beast::get_lowest_layer(*stream_).close(ignored);
    }

    static Clock::time_point after(Seconds wait) {
        return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(kLongestWait, wait));
    }

    void prepare_tls(const std::string& ca_file, const std::string& host) {
        auto& tls = tls_.emplace(asio::ssl::context::tls_client);
        beast::error_code error;
        ca_file.empty() ? tls.set_default_verify_paths(error) : tls.load_verify_file(ca_file, error);
        if (error) throw std::invalid_argument("ca_file: " + ca_file + " cannot be read: " + error.message());
        tls.set_verify_mode(asio::ssl::verify_peer);
        tls.set_verify_callback(asio::ssl::host_name_verification(host));
        stream_.emplace(io_.get_executor(), tls);
        SSL_set_tlsext_host_name(stream_->next_layer().native_handle(), host.c_str());
    }

    void upgrade(const std::string& key, const Address& address, const std::string& subprotocol,
                 Clock::time_point deadline) {
        using beast::http::field;
        stream_->set_option(
            beast::websocket::stream_base::decorator([&](beast::websocket::request_type& request) {
                if (!key.empty()) request.set(field::authorization, "Api-Key " + key);
                if (!subprotocol.empty()) request.set(field::sec_websocket_protocol, subprotocol);
            }));
        stream_->binary(true);
        stream_->auto_fragment(false);
        stream_->write_buffer_bytes(kWriteBytes);
        stream_->read_message_max(kMaxMessageBytes);
        stream_->async_handshake(response_, address.authority, address.path, Keep{&done_});
        if (run(done_, deadline) && *done_ == beast::websocket::error::upgrade_declined) {
            fail("HTTP " + std::to_string(response_.result_int()) + " " + std::string(response_.reason()));
        }
        finish(deadline);
        if (response_[field::sec_websocket_protocol] != subprotocol) fail("it does not speak " + subprotocol);
    }

    bool run(const std::optional<beast::error_code>& outcome, Clock::time_point deadline) {
        io_.restart();
        while (!outcome && (io_.poll_one() || io_.run_one_until(deadline))) {
        }
        return outcome.has_value();
    }

    void finish(Clock::time_point deadline) {
        if (!run(done_, deadline)) fail("timed out");
        if (const auto error = *std::exchange(done_, std::nullopt)) fail(error.message());
    }

    void require_open() {
        if (!beast::get_lowest_layer(*stream_).is_open()) fail("the connection is closed");
    }

    beast::flat_buffer buffer_;
    beast::websocket::response_type response_;
    std::optional<beast::error_code> done_, read_;
    bool is_reading_ = false;
    asio::io_context io_;
    std::optional<asio::ssl::context> tls_;
    std::optional<beast::websocket::stream<Layer, false>> stream_;
};

}  // namespace

std::unique_ptr<Socket> Socket::open(const Server& server, std::string_view subprotocol) {
    const Address address(server.url);
    if (!is_printable(server.api_key)) throw std::invalid_argument("api_key: expected ASCII with no space");
    if (!(server.timeout.count() > 0)) throw std::invalid_argument("timeout: expected a time above 0");
    if (address.is_secure) return std::make_unique<BeastSocket<Secure>>(server, address, subprotocol);
    if (!server.ca_file.empty()) throw std::invalid_argument("ca_file: the url is not encrypted; use wss://");
    return std::make_unique<BeastSocket<Plain>>(server, address, subprotocol);
}

}  // namespace qi

// What goes to a Qi server, and what comes back. docs/protocol.md has the meaning of each field.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace qi {

// An observation got a reason instead of actions. The client stays usable.
struct Refused : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// The connection failed, timed out or carried something that is not Qi's protocol. It is closed.
struct ConnectionError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A view of a std::vector, a std::array, an Eigen vector, or a pointer and a size.
template <class T>
struct Span {
    Span(T* first, std::size_t count) : data(first), size(count) {}
    template <class Container, class = decltype(std::declval<Container&>().data())>
    Span(Container&& values) : Span(values.data(), values.size()) {}

    T* data;
    std::size_t size;
};

// Each method copies its values, and replaces what the key held.
struct Observation {
    // Rows of RGB pixels, with no padding between them.
    Observation& image(const std::string& key, Span<const std::uint8_t> rgb, std::size_t height,
                       std::size_t width);
    // A JPEG or PNG file's bytes.
    Observation& encoded_image(const std::string& key, Span<const std::uint8_t> file);
    Observation& numbers(const std::string& key, Span<const double> values);
    // Row after row, for `noise` and `committed_actions`.
    Observation& table(const std::string& key, Span<const double> values, std::size_t columns);
    Observation& text(const std::string& key, std::string_view utf8);
    Observation& count(const std::string& key, std::uint64_t value);

    // Each value as msgpack.
    std::map<std::string, std::string> fields;
};

struct Input {
    std::string key;
    // Height, width and 3 for a camera; one length for a part of the state.
    std::vector<std::size_t> shape;
    bool optional = false;

    bool is_camera() const { return shape.size() == 3; }
    bool operator==(const Input& other) const {
        return key == other.key && shape == other.shape && optional == other.optional;
    }
};

struct Metadata {
    std::vector<Input> inputs;
    std::string family;
    bool random_weights = false;
    std::size_t horizon = 0, action_dim = 0, max_delay = 0, max_message_bytes = 0;
    // The length of all parts of the state together.
    std::size_t state_dim = 0;
    // These are empty where the server does not tell.
    std::vector<std::string> state_names, action_names;
    std::vector<double> action_step;
};

struct Chunk {
    // `horizon` rows of `action_dim` finite numbers, in the robot's units.
    std::vector<double> actions;
    // The server's timings, in milliseconds.
    std::map<std::string, double> timing;
};

struct ObserveOptions {
    std::optional<double> deadline_ms, age_ms;
    std::optional<std::uint64_t> tick;
    bool frames = false;
};

// A message of the streaming protocol.
struct Answer {
    enum class Type { chunk, dropped, error, frames, reset };

    Type type = Type::reset;
    std::optional<std::uint64_t> id;
    Chunk chunk;
    // Why it was dropped or has no frames, or an error's cause.
    std::string reason;
    std::string message;
    // JPEG files.
    std::vector<std::string> frames;
};

}  // namespace qi

#include "wire.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <msgpack.hpp>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "doubles are sent as they lie in memory");

namespace qi {
namespace {

constexpr std::size_t kMaxItems = 4096, kMaxDepth = 8, kMaxFieldBytes = std::size_t{1} << 30;

// What msgpack::packer writes to.
struct Bytes : std::string {
    void write(const char* data, std::size_t size) { append(data, size); }
};
using Packer = msgpack::packer<Bytes>;

template <class T>
msgpack::type::raw_ref binary(Span<const T> values) {
    if (values.size > kMaxFieldBytes / sizeof(T)) throw std::invalid_argument("a field has over 1 GiB");
    return {reinterpret_cast<const char*>(values.data), static_cast<std::uint32_t>(values.size * sizeof(T))};
}

template <class T>
std::string packed(const T& value) {
    Bytes bytes;
    Packer(bytes).pack(value);
    return std::move(bytes);
}

template <class T>
std::string packed_array(Span<const T> values, const char* dtype, const std::vector<std::size_t>& shape) {
    const auto key = [](std::string_view name) { return binary<char>(name); };
    Bytes bytes;
    Packer packer(bytes);
    packer.pack_map(4).pack(key("__ndarray__")).pack(true).pack(key("dtype")).pack(std::string(dtype));
    packer.pack(key("shape")).pack(shape).pack(key("data")).pack(binary(values));
    return std::move(bytes);
}

template <class T>
void pack_field(Packer& packer, const std::string& key, const std::optional<T>& value) {
    value ? packer.pack(key).pack(*value) : packer.pack(key).pack_nil();
}

std::string followed_by(Bytes bytes, const Observation& observation) {
    std::size_t size = bytes.size();
    for (const auto& [key, value] : observation.fields) size += key.size() + value.size() + 16;
    bytes.reserve(size);
    Packer packer(bytes);
    packer.pack_map(observation.fields.size());
    for (const auto& [key, value] : observation.fields) {
        packer.pack(key);
        bytes.append(value);
    }
    return std::move(bytes);
}

void require(bool holds, const std::string& what) {
    if (!holds) throw ConnectionError("the server's message is not of Qi's protocol: " + what);
}

// A map whose keys are str or bin. Nil counts as absent.
class Fields {
public:
    explicit Fields(const msgpack::object& map) {
        require(map.type == msgpack::type::MAP, "expected a map");
        for (const auto& [key, value] : map.via.map) {
            if (!value.is_nil()) entries.emplace_back(convert<std::string>(key, "a key"), value);
        }
    }

    template <class T>
    std::optional<T> find(const std::string& name) const {
        for (const auto& [key, value] : entries) {
            if (key == name) return convert<T>(value, name);
        }
        return std::nullopt;
    }

    template <class T>
    T get(const std::string& name) const {
        auto value = find<T>(name);
        require(value.has_value(), name + " is missing");
        return *std::move(value);
    }

    Fields map(const std::string& name) const { return Fields(get<msgpack::object>(name)); }

    std::vector<std::pair<std::string, msgpack::object>> entries;

private:
    template <class T>
    static T convert(const msgpack::object& value, const std::string& name) {
        try {
            return value.as<T>();
        } catch (const msgpack::type_error&) {
            throw ConnectionError("the server's message has " + name + " of another type");
        }
    }
};

msgpack::object_handle unpack(std::string_view message) {
    const msgpack::unpack_limit limit(kMaxItems, kMaxItems, message.size(), message.size(), 0, kMaxDepth);
    try {
        std::size_t used = 0;
        auto handle = msgpack::unpack(message.data(), message.size(), used, nullptr, nullptr, limit);
        require(used == message.size(), "bytes follow its end");
        return handle;
    } catch (const msgpack::unpack_error& error) {
        throw ConnectionError(std::string("the server's message is not msgpack: ") + error.what());
    }
}

Chunk read_chunk(const Fields& fields, const std::string& timing, const Metadata& metadata) {
    const Fields array = fields.map("actions");
    const auto data = array.get<std::string>("data");
    const std::vector<std::size_t> shape{metadata.horizon, metadata.action_dim};
    require(array.get<std::string>("dtype") == "<f8" &&
                array.get<std::vector<std::size_t>>("shape") == shape &&
                data.size() == shape[0] * shape[1] * sizeof(double),
            "actions are not float64 of the shape that the metadata gave");
    Chunk chunk{std::vector<double>(shape[0] * shape[1]), fields.get<std::map<std::string, double>>(timing)};
    std::memcpy(chunk.actions.data(), data.data(), data.size());
    require(
        std::all_of(chunk.actions.begin(), chunk.actions.end(), [](double x) { return std::isfinite(x); }),
        "actions hold NaN or infinity");
    return chunk;
}

}  // namespace

Observation& Observation::image(const std::string& key, Span<const std::uint8_t> rgb, std::size_t height,
                                std::size_t width) {
    if (rgb.size != height * width * 3) {
        throw std::invalid_argument(key + ": got " + std::to_string(rgb.size) + " bytes, expected 3 a pixel");
    }
    fields[key] = packed_array(rgb, "|u1", {height, width, 3});
    return *this;
}

Observation& Observation::encoded_image(const std::string& key, Span<const std::uint8_t> file) {
    fields[key] = packed(binary(file));
    return *this;
}

Observation& Observation::numbers(const std::string& key, Span<const double> values) {
    fields[key] = packed_array(values, "<f8", {values.size});
    return *this;
}

Observation& Observation::table(const std::string& key, Span<const double> values, std::size_t columns) {
    if (!columns || values.size % columns) throw std::invalid_argument(key + ": the last row is not whole");
    fields[key] = packed_array(values, "<f8", {values.size / columns, columns});
    return *this;
}

Observation& Observation::text(const std::string& key, std::string_view utf8) {
    fields[key] = packed(std::string(utf8));
    return *this;
}

Observation& Observation::count(const std::string& key, std::uint64_t value) {
    fields[key] = packed(value);
    return *this;
}

std::string wire::pack(const Observation& observation) { return followed_by({}, observation); }

std::string wire::pack_observe(std::uint64_t id, const Observation& observation,
                               const ObserveOptions& options) {
    Bytes bytes;
    Packer packer(bytes);
    packer.pack_map(7).pack("type").pack("observe").pack("id").pack(id).pack("frames").pack(options.frames);
    pack_field(packer, "deadline_ms", options.deadline_ms);
    pack_field(packer, "age_ms", options.age_ms);
    pack_field(packer, "tick", options.tick);
    packer.pack("observation");
    return followed_by(std::move(bytes), observation);
}

std::string wire::pack_reset(std::optional<std::uint64_t> seed) {
    Bytes bytes;
    Packer packer(bytes);
    packer.pack_map(2).pack("type").pack("reset");
    pack_field(packer, "seed", seed);
    return std::move(bytes);
}

Metadata wire::read_metadata(std::string_view message) {
    using Names = std::vector<std::string>;
    const auto handle = unpack(message);
    const Fields fields(*handle);
    Metadata metadata;
    for (const auto& [key, value] : fields.map("inputs").entries) {
        const Fields facts(value);
        const Input input{key, facts.get<std::vector<std::size_t>>("shape"), facts.get<bool>("optional")};
        require(input.is_camera() || (input.shape.size() == 1 && input.shape[0] <= kMaxItems),
                "an input is neither a camera nor a part of the state");
        metadata.state_dim += input.is_camera() ? 0 : input.shape[0];
        metadata.inputs.push_back(input);
    }
    metadata.family = fields.get<std::string>("family");
    metadata.random_weights = fields.get<bool>("random_weights");
    metadata.horizon = fields.get<std::size_t>("horizon");
    metadata.action_dim = fields.get<std::size_t>("action_dim");
    metadata.max_delay = fields.get<std::size_t>("max_delay");
    metadata.max_message_bytes = fields.get<std::size_t>("max_message_bytes");
    metadata.state_names = fields.find<Names>("state_names").value_or(Names{});
    metadata.action_names = fields.find<Names>("action_names").value_or(Names{});
    const auto& step = metadata.action_step =
        fields.find<std::vector<double>>("action_step").value_or(std::vector<double>{});
    for (const std::size_t size : {metadata.horizon, metadata.action_dim}) {
        require(size > 0 && size <= kMaxItems, "horizon or action_dim is out of range");
    }
    require(metadata.max_delay <= kMaxItems, "max_delay is out of range");
    require((step.empty() || step.size() == metadata.action_dim) &&
                std::all_of(step.begin(), step.end(), [](double limit) { return limit > 0; }),
            "action_step is not a limit for each action");
    return metadata;
}

Chunk wire::read_reply(std::string_view message, const Metadata& metadata) {
    return read_chunk(Fields(*unpack(message)), "policy_timing", metadata);
}

Answer wire::read_answer(std::string_view message, const Metadata& metadata) {
    const auto handle = unpack(message);
    const Fields fields(*handle);
    const auto type = fields.get<std::string>("type");
    Answer answer;
    answer.id = fields.find<std::uint64_t>("id");
    answer.reason = fields.find<std::string>(type == "error" ? "cause" : "reason").value_or("");
    require(answer.id || type == "error" || type == "reset", "id is missing");
    if (type == "chunk") {
        answer.type = Answer::Type::chunk;
        answer.chunk = read_chunk(fields, "timing", metadata);
    } else if (type == "dropped") {
        answer.type = Answer::Type::dropped;
    } else if (type == "error") {
        answer.type = Answer::Type::error;
        answer.message = fields.get<std::string>("message");
    } else if (type == "frames") {
        answer.type = Answer::Type::frames;
        answer.frames = fields.get<std::vector<std::string>>("frames");
    } else {
        require(type == "reset", "its type is unknown");
    }
    return answer;
}

}  // namespace qi

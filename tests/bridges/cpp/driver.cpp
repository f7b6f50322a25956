// Lets the Python tests call the client. It reads [command, arguments...] and writes a result, in msgpack.
#include <unistd.h>

#include <iostream>
#include <msgpack.hpp>
#include <mutex>

#include "link.hpp"
#include "wire.hpp"

using Numbers = std::vector<double>;
using Bytes = std::vector<std::uint8_t>;
using Id = std::optional<std::uint64_t>;
using std::string;
using std::tuple;

thread_local std::size_t allocations = 0;
void* operator new(std::size_t size) { return ++allocations, std::malloc(size); }
void* operator new(std::size_t size, const std::nothrow_t&) noexcept { return operator new(size); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

std::map<string, std::function<void(const msgpack::object&)>> commands;

template <class Result, class... Arguments>
void define(const string& name, std::function<Result(Arguments...)> work) {
    commands[name] = [work](const msgpack::object& arguments) {
        const auto values = arguments.as<tuple<Arguments...>>();
        if constexpr (std::is_void_v<Result>) {
            std::apply(work, values);
            msgpack::pack(std::cout, tuple(string("ok"), true));
        } else {
            msgpack::pack(std::cout, tuple(string("ok"), std::apply(work, values)));
        }
    };
}

template <class Work>
void command(const string& name, Work work) {
    define(name, std::function(work));
}

auto told(const qi::Metadata& m) {
    return tuple(m.horizon, m.action_dim, m.state_dim, m.family, m.action_names);
}
auto told(const qi::Report& r) {
    return tuple(r.delay_ticks, r.chunks, r.actions, r.stalls, r.expired, r.limited);
}
auto told(const qi::Answer& a) {
    const char* types[] = {"chunk", "dropped", "error", "frames", "reset"};
    return tuple(string(types[int(a.type)]), a.id, a.chunk.actions, a.reason, a.message, a.frames.size());
}

qi::Server server;
qi::Pacing pacing;
qi::Metadata metadata;
std::mutex observing, complaining;
qi::Observation observation;
std::vector<string> complaints;
std::optional<qi::Client> client;
std::optional<qi::Stream> stream;
std::optional<qi::Controller> controller;
std::optional<qi::Planner> planner;

void define_values() {
    command("server", [](string url, string key, string ca_file, double timeout) {
        server = {url, key, ca_file, qi::Seconds(timeout)};
    });
    command("pacing", [](double rate, bool chunking, std::size_t replan, std::size_t fade, double age,
                         double late) { pacing = {rate, chunking, replan, fade, age, late}; });
    command("lock", [] { observing.lock(); });
    command("unlock", [] { observing.unlock(); });
    command("clear", [] { observation = {}; });
    command("image",
            [](string key, Bytes rgb, int height, int width) { observation.image(key, rgb, height, width); });
    command("encoded_image", [](string key, Bytes file) { observation.encoded_image(key, file); });
    command("numbers", [](string key, Numbers values) { observation.numbers(key, values); });
    command("table",
            [](string key, Numbers values, int columns) { observation.table(key, values, columns); });
    command("text", [](string key, string text) { observation.text(key, text); });
    command("count", [](string key, std::uint64_t value) { observation.count(key, value); });
}

void define_protocols() {
    command("client", [] { return told(client.emplace(server).metadata()); });
    command("infer", [] {
        const double started = qi::seconds_now();
        const qi::Chunk chunk = client->infer(observation);
        return tuple(chunk.actions, qi::seconds_now() - started);
    });
    command("stream", [] { return told(stream.emplace(server).metadata()); });
    command("observe", [](std::uint64_t id, std::optional<double> deadline_ms, Id tick, bool frames) {
        stream->observe(id, observation, {deadline_ms, 1.5, tick, frames});
    });
    command("reset_stream", [](Id seed) { stream->reset(seed); });
    command("receive", [](double wait) {
        const auto answer = stream->receive(qi::Seconds(wait));
        return answer ? std::optional(told(*answer)) : std::nullopt;
    });
    command("read_metadata",
            [](string message) { return told(metadata = qi::wire::read_metadata(message)); });
    command("read_reply", [](string message) { return qi::wire::read_reply(message, metadata).actions; });
    command("read_answer", [](string message) { return told(qi::wire::read_answer(message, metadata)); });
}

void define_controller() {
    command("controller", [] {
        const auto observe = [](qi::Observation& next) {
            const std::lock_guard lock(observing);
            if (observation.fields.empty()) throw std::runtime_error("the cameras are off");
            next.fields.insert(observation.fields.begin(), observation.fields.end());
        };
        controller.emplace(server, pacing, observe, [](const string& problem) {
            const std::lock_guard lock(complaining);
            complaints.push_back(problem);
        });
    });
    // The actions that were played, the status, and how often the controller allocated.
    command("tick", [](Numbers state, int ticks) {
        const char* names[] = {"connected", "too_slow", "refused", "disconnected"};
        std::vector<Numbers> played;
        Numbers action(controller->metadata().action_dim);
        std::size_t allocated = 0;
        while (ticks--) {
            const std::size_t before = allocations;
            const bool plays = controller->next_action(state, action);
            allocated += allocations - before;
            if (plays) played.push_back(action);
            std::this_thread::sleep_for(qi::Seconds(1 / pacing.rate_hz));
        }
        return tuple(played, string(names[int(controller->status())]), allocated);
    });
    command("reset_controller", [](Id seed) { controller->reset(seed); });
    command("report", [] { return told(controller->report()); });
    command("complaints", [] {
        const std::lock_guard lock(complaining);
        return complaints;
    });
}

void define_planner() {
    command("planner", [] { planner.emplace(metadata, pacing); });
    command("reset_planner", [] { planner->reset(); });
    command("lose_connection", [] { planner->lose_connection(); });
    command("wants_observation", [](double now) { return planner->wants_observation(now); });
    command("ask", [](std::uint64_t id, double now) {
        qi::Motion m(metadata);
        planner->ask(id, now, m);
        m.committed.resize(m.rows * metadata.action_dim);
        m.last_action.resize(m.has_last_action * metadata.action_dim);
        return tuple(m.last_action, m.committed, m.inference_delay, m.execution_horizon);
    });
    command("hear", [](string message, double arrived, double now) {
        const qi::Answer answer = qi::wire::read_answer(message, metadata);
        return planner->hear({*answer.id, answer.type, arrived, answer.chunk.actions}, now);
    });
    command("play", [](double now) {
        Numbers action(metadata.action_dim);
        action.resize(planner->play(now, action.data()) * action.size());
        return tuple(action, planner->is_too_slow(), told(planner->report()));
    });
}

void obey(const msgpack::object& message) {
    const auto fail = [](string kind, const std::exception& error) {
        msgpack::pack(std::cout, tuple(kind, string(error.what())));
    };
    try {
        const auto [name, arguments] = message.as<tuple<string, msgpack::object>>();
        commands.at(name)(arguments);
    } catch (const qi::Refused& error) {
        fail("Refused", error);
    } catch (const qi::ConnectionError& error) {
        fail("ConnectionError", error);
    } catch (const std::invalid_argument& error) {
        fail("invalid_argument", error);
    }
    std::cout.flush();
}

int main() {
    define_values(), define_protocols(), define_controller(), define_planner();
    msgpack::unpacker input;
    while (true) {
        input.reserve_buffer(1 << 16);
        const auto size = read(STDIN_FILENO, input.buffer(), input.buffer_capacity());
        if (size <= 0) break;
        input.buffer_consumed(size);
        for (msgpack::object_handle message; input.next(message);) obey(*message);
    }
    // OpenSSL cleans up at exit, before these would.
    controller.reset(), stream.reset(), client.reset();
}

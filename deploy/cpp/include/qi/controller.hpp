// The client for a real-time control loop.
#pragma once

#include <functional>

#include "qi/client.hpp"

namespace qi {

// docs/client.md explains these.
struct Pacing {
    double rate_hz;
    bool chunking = true;
    // 0 stands for half the horizon.
    std::size_t replan_ticks = 0;
    std::size_t fade_ticks = 10;
    double max_age_s = 2, max_late_s = 0.25;
};

struct Report {
    std::size_t delay_ticks = 0, chunks = 0, actions = 0, stalls = 0, expired = 0, limited = 0;
};

enum class Status { connected, too_slow, refused, disconnected };

// A thread of its own serves the socket and runs both callbacks. The methods are for one other thread, and
// none of them takes a lock, allocates, or makes a system call beyond reading the clock.
class Controller {
public:
    // Adds the newest frames and the prompt. It may throw if it has none that are fit to use.
    using Observe = std::function<void(Observation&)>;
    // Hears why an observation was refused, or the connection lost. It must not throw.
    using Complain = std::function<void(const std::string&)>;

    // The first connection must succeed. One that is lost later is opened again.
    Controller(const Server& server, const Pacing& pacing, Observe observe, Complain complain = to_stderr);
    ~Controller();

    // Call it once a tick, with the parts of the state in the order of the metadata's inputs. False means
    // that the robot has to hold. Only sizes other than `state_dim` and `action_dim` make it throw.
    [[nodiscard]] bool next_action(Span<const double> state, Span<double> action);
    // Starts an episode. No action that is queued or being computed will be played.
    void reset(std::optional<std::uint64_t> seed = {});
    // As of the last tick.
    Status status() const;
    Report report() const;
    const Metadata& metadata() const;

    static void to_stderr(const std::string& problem);

private:
    struct Parts;
    std::unique_ptr<Parts> parts_;
};

}  // namespace qi

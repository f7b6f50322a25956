// When to ask for a chunk, and which of its actions to play: the rules of qi_server/client/planner.py, in
// storage that is allocated once. It has no socket and no clock of its own.
#pragma once

#include <array>

#include "qi/controller.hpp"

namespace qi {

// What an observation says of the motion under way.
struct Motion {
    explicit Motion(const Metadata& metadata)
        : committed(metadata.horizon * metadata.action_dim), last_action(metadata.action_dim) {}

    std::vector<double> committed, last_action;
    std::size_t rows = 0, inference_delay = 0, execution_horizon = 0;
    bool has_last_action = false;
};

// What became of an observation.
struct Outcome {
    std::uint64_t id;
    Answer::Type type;
    double arrived;
    std::vector<double> actions;
};

class Planner {
public:
    Planner(const Metadata& metadata, const Pacing& pacing);

    void reset();
    void lose_connection();
    bool is_too_slow() const;
    bool wants_observation(double now);
    void ask(std::uint64_t id, double now, Motion& motion);
    // False if nobody waits for it any longer.
    bool hear(const Outcome& outcome, double now);
    bool play(double now, double* action);
    Report report() const;

private:
    struct Asked {
        std::uint64_t id;
        std::size_t played;
        double observed;
    };

    std::size_t queued() const { return horizon_ - next_; }
    std::size_t longest_delay() const;
    std::size_t expected_delay() const;
    void join(const Asked& asked, const std::vector<double>& actions, double now);
    void expire(double now);

    Pacing pacing_;
    std::size_t horizon_, width_, max_delay_;
    std::vector<double> step_, chunk_, last_;
    std::array<std::size_t, 10> delays_{};
    std::size_t delays_seen_ = 0;
    bool is_warm_ = false, has_last_ = false;
    // The chunk's row that is played next, and when it is due.
    std::size_t next_;
    double due_ = 0;
    std::size_t played_ = 0;
    double played_at_ = 0;
    std::optional<Asked> asked_;
    Report counts_;
};

}  // namespace qi

#include "qi/controller.hpp"

#include <algorithm>
#include <iostream>

#include "link.hpp"

namespace qi {

struct Controller::Parts {
    Parts(const Server& server, const Pacing& pacing, Observe observe, Complain complain)
        : link(server, pacing.max_age_s, std::move(observe), std::move(complain)),
          planner(link.metadata, pacing) {}

    void listen(double now) {
        if (const Outcome* outcome = link.outcomes.take(); outcome && planner.hear(*outcome, now)) {
            was_refused = outcome->type == Answer::Type::error;
        }
        if (const unsigned current = link.connection(); current != connection) {
            connection = current;
            planner.lose_connection();
        }
    }

    void ask(Span<const double> state, double now) {
        Request& request = link.requests.draft();
        request.id = ++last_id;
        request.connection = connection;
        request.episode = episode;
        request.observed = now;
        std::copy_n(state.data, state.size, request.state.begin());
        planner.ask(request.id, now, request.motion);
        link.requests.post();
    }

    Link link;
    Planner planner;
    unsigned connection = link.connection();
    std::uint64_t last_id = 0;
    Episode episode;
    bool was_refused = false;
};

Controller::Controller(const Server& server, const Pacing& pacing, Observe observe, Complain complain)
    : parts_(std::make_unique<Parts>(server, pacing, std::move(observe), std::move(complain))) {}

Controller::~Controller() = default;

bool Controller::next_action(Span<const double> state, Span<double> action) {
    if (state.size != metadata().state_dim || action.size != metadata().action_dim) {
        throw std::invalid_argument("the server has " + std::to_string(metadata().state_dim) +
                                    " state values and " + std::to_string(metadata().action_dim) +
                                    " actions");
    }
    const double now = seconds_now();
    parts_->listen(now);
    if (parts_->connection && parts_->planner.wants_observation(now)) parts_->ask(state, now);
    return parts_->planner.play(now, action.data);
}

void Controller::reset(std::optional<std::uint64_t> seed) {
    parts_->planner.reset();
    parts_->episode = {parts_->episode.number + 1, seed};
}

Status Controller::status() const {
    if (!parts_->connection) return Status::disconnected;
    if (parts_->was_refused) return Status::refused;
    return parts_->planner.is_too_slow() ? Status::too_slow : Status::connected;
}

Report Controller::report() const { return parts_->planner.report(); }

const Metadata& Controller::metadata() const { return parts_->link.metadata; }

void Controller::to_stderr(const std::string& problem) { std::cerr << "qi: " + problem + "\n"; }

}  // namespace qi

#include "link.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace qi {
namespace {

// This thread looks for requests, because waking it would cost the control loop a system call.
constexpr Seconds kLookEvery{0.001}, kRetryAfter{0.25};
// Each observation is answered by its deadline, or when the next one comes. So a silent server is gone.
constexpr double kSilenceSeconds = 5;

// A server that comes back with any of these changed is not the one that the robot was started with.
auto contract(const Metadata& m) {
    return std::tie(m.inputs, m.horizon, m.action_dim, m.family, m.random_weights, m.max_delay, m.action_step,
                    m.state_names, m.action_names);
}

}  // namespace

Link::Link(const Server& server, double max_age_s, Controller::Observe observe, Controller::Complain complain)
    : server_(server),
      max_age_s_(max_age_s),
      observe_(std::move(observe)),
      complain_(std::move(complain)),
      stream_(server),
      metadata(stream_->metadata()),
      requests(Request(metadata)),
      outcomes({}),
      thread_(&Link::keep_open, this) {}

Link::~Link() {
    is_stopping_ = true;
    thread_.join();
}

void Link::keep_open() {
    for (unsigned attempt = 1; !is_stopping_; ++attempt) {
        try {
            if (!stream_ && contract(stream_.emplace(server_).metadata()) != contract(metadata)) {
                throw Refused("the server came back with other inputs, sizes, joints, family or step limits");
            }
            connection_ = attempt;
            converse();
        } catch (const std::exception& error) {
            connection_ = 0;
            stream_.reset();
            complain(error.what());
            std::this_thread::sleep_for(kRetryAfter);
        }
    }
}

void Link::converse() {
    waiting_since_.reset();
    while (!is_stopping_) {
        if (const Request* request = requests.take(); request && request->connection == connection_) {
            send(*request);
        }
        const auto heard = stream_->receive(kLookEvery);
        if (!heard) {
            if (waiting_since_ && seconds_now() > *waiting_since_ + max_age_s_ + kSilenceSeconds) {
                throw ConnectionError(server_.url + ": the server has gone silent");
            }
            continue;
        }
        waiting_since_.reset();
        if (heard->type == Answer::Type::reset || heard->id.value_or(id_) != id_) continue;
        answer(heard->type, heard->chunk.actions);
        if (heard->type == Answer::Type::error) complain(heard->message);
        if (heard->type == Answer::Type::dropped) complain("an observation was dropped: " + heard->reason);
        if (heard->type == Answer::Type::chunk) last_problem_.clear();
    }
}

void Link::send(const Request& request) {
    id_ = request.id;
    if (std::exchange(episode_, request.episode.number) != request.episode.number) {
        prompt_.clear();
        stream_->reset(request.episode.seed);
    }
    try {
        const Observation observation = observe(request);
        ObserveOptions options;
        options.age_ms = 1e3 * (seconds_now() - request.observed);
        options.deadline_ms = std::max(0.0, 1e3 * max_age_s_ - *options.age_ms);
        stream_->observe(id_, observation, options);
        waiting_since_ = waiting_since_.value_or(seconds_now());
    } catch (const ConnectionError&) {
        throw;
    } catch (const std::exception& error) {
        answer(Answer::Type::error);
        complain(error.what());
    }
}

Observation Link::observe(const Request& request) {
    Observation observation;
    const double* part = request.state.data();
    for (const Input& input : metadata.inputs) {
        if (input.is_camera()) continue;
        observation.numbers(input.key, {part, input.shape[0]});
        part += input.shape[0];
    }
    const Motion& motion = request.motion;
    if (motion.has_last_action) observation.numbers("last_action", motion.last_action);
    if (const std::size_t width = metadata.action_dim; motion.rows) {
        observation.table("committed_actions", {motion.committed.data(), motion.rows * width}, width)
            .count("inference_delay", motion.inference_delay)
            .count("execution_horizon", motion.execution_horizon);
    }
    observe_(observation);
    // The server remembers the prompt too, but not over a restart.
    decltype(prompt_) prompt;
    for (const char* key : {"prompt", "task"}) prompt.insert(observation.fields.extract(key));
    if (!prompt.empty()) prompt_ = prompt;
    observation.fields.insert(prompt_.begin(), prompt_.end());
    return observation;
}

void Link::answer(Answer::Type type, const std::vector<double>& actions) {
    outcomes.draft() = {id_, type, seconds_now(), actions};
    outcomes.post();
}

void Link::complain(const std::string& problem) {
    if (std::exchange(last_problem_, problem) != problem) complain_(problem);
}

}  // namespace qi

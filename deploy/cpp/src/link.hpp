// The controller's other thread: it turns requests into observations, and keeps a stream open for them.
#pragma once

#include <thread>

#include "mailbox.hpp"
#include "planner.hpp"

namespace qi {

inline double seconds_now() { return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

struct Episode {
    std::uint64_t number = 0;
    std::optional<std::uint64_t> seed;
};

struct Request {
    explicit Request(const Metadata& metadata) : state(metadata.state_dim), motion(metadata) {}

    std::uint64_t id = 0;
    unsigned connection = 0;
    Episode episode;
    double observed = 0;
    std::vector<double> state;
    Motion motion;
};

class Link {
public:
    Link(const Server& server, double max_age_s, Controller::Observe observe, Controller::Complain complain);
    ~Link();

    // Another number for each connection, and 0 without one.
    unsigned connection() const { return connection_; }

private:
    void keep_open();
    void converse();
    void send(const Request& request);
    Observation observe(const Request& request);
    void answer(Answer::Type type, const std::vector<double>& actions = {});
    void complain(const std::string& problem);

    Server server_;
    double max_age_s_;
    Controller::Observe observe_;
    Controller::Complain complain_;
    std::optional<Stream> stream_;

public:
    const Metadata metadata;
    Mailbox<Request> requests;
    Mailbox<Outcome> outcomes;

private:
    std::uint64_t id_ = 0, episode_ = 0;
    std::optional<double> waiting_since_;
    decltype(Observation::fields) prompt_;
    std::string last_problem_;
    std::atomic<unsigned> connection_{1};
    std::atomic<bool> is_stopping_{false};
    std::thread thread_;
};

}  // namespace qi

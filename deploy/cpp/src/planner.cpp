#include "planner.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace qi {

Planner::Planner(const Metadata& metadata, const Pacing& pacing)
    : pacing_(pacing),
      horizon_(metadata.horizon),
      width_(metadata.action_dim),
      max_delay_(metadata.max_delay),
      step_(metadata.action_step),
      chunk_(horizon_ * width_),
      last_(width_),
      next_(horizon_) {
    for (const double value :
         {pacing.rate_hz, 1.0 * pacing.fade_ticks, pacing.max_age_s, pacing.max_late_s}) {
        if (!(value > 0 && std::isfinite(value))) {
            throw std::invalid_argument(
                "rate_hz, fade_ticks, max_age_s and max_late_s must be finite and above 0");
        }
    }
    step_.resize(width_, INFINITY);
}

void Planner::reset() {
    next_ = horizon_;
    played_ = 0;
    has_last_ = false;
    asked_.reset();
}

void Planner::lose_connection() {
    asked_.reset();
    is_warm_ = false;
}

bool Planner::is_too_slow() const {
    return delays_seen_ && delays_[(delays_seen_ - 1) % delays_.size()] > max_delay_;
}

bool Planner::wants_observation(double now) {
    expire(now);
    if (asked_) return false;
    if (is_too_slow() || !queued()) return !queued();
    // Early enough for an answer that takes twice as long as the slowest of late.
    return queued() <= 2 * expected_delay() + 1 ||
           next_ >= (pacing_.replan_ticks ? pacing_.replan_ticks : horizon_ / 2);
}

void Planner::ask(std::uint64_t id, double now, Motion& motion) {
    asked_ = Asked{id, played_, now};
    motion.has_last_action = has_last_;
    std::copy(last_.begin(), last_.end(), motion.last_action.begin());
    motion.rows = pacing_.chunking ? queued() : 0;
    std::copy_n(chunk_.begin() + next_ * width_, motion.rows * width_, motion.committed.begin());
    motion.inference_delay = expected_delay();
    motion.execution_horizon = motion.inference_delay + pacing_.fade_ticks;
}

bool Planner::hear(const Outcome& outcome, double now) {
    if (!asked_ || asked_->id != outcome.id) return false;
    const Asked asked = *std::exchange(asked_, std::nullopt);
    if (outcome.type == Answer::Type::chunk) {
        // A connection's first call says little about the others.
        if (std::exchange(is_warm_, true)) {
            const double ticks = std::ceil((outcome.arrived - asked.observed) * pacing_.rate_hz);
            delays_[delays_seen_++ % delays_.size()] = static_cast<std::size_t>(ticks);
        }
        join(asked, outcome.actions, now);
    }
    counts_.expired += outcome.type == Answer::Type::dropped;
    return true;
}

bool Planner::play(double now, double* action) {
    expire(now);
    if (!queued()) {
        counts_.stalls += played_ > 0;
        return false;
    }
    const double* planned = &chunk_[next_++ * width_];
    for (std::size_t i = 0; i < width_; ++i) {
        last_[i] = has_last_ ? std::clamp(planned[i], last_[i] - step_[i], last_[i] + step_[i]) : planned[i];
    }
    std::copy(last_.begin(), last_.end(), action);
    counts_.limited += !std::equal(last_.begin(), last_.end(), planned);
    has_last_ = true;
    played_at_ = now;
    due_ += 1 / pacing_.rate_hz;
    ++played_;
    ++counts_.actions;
    return true;
}

Report Planner::report() const {
    Report report = counts_;
    report.delay_ticks = longest_delay();
    return report;
}

std::size_t Planner::longest_delay() const { return *std::max_element(delays_.begin(), delays_.end()); }

std::size_t Planner::expected_delay() const {
    return std::min(delays_seen_ ? longest_delay() : horizon_ / 2, max_delay_);
}

// Skips what the robot played meanwhile, not what the clock suggests.
void Planner::join(const Asked& asked, const std::vector<double>& actions, double now) {
    const std::size_t played = played_ - asked.played;
    const double age = now - asked.observed;
    // To a robot that has stood still, the observation is as true as it was.
    const double due = played ? asked.observed + played / pacing_.rate_hz : now;
    const bool is_over = played && (played >= horizon_ || age * pacing_.rate_hz >= horizon_);
    if (is_over || age > pacing_.max_age_s || now > due + pacing_.max_late_s) {
        ++counts_.expired;
        return;
    }
    std::copy(actions.begin(), actions.end(), chunk_.begin());
    next_ = played;
    due_ = due;
    ++counts_.chunks;
}

void Planner::expire(double now) {
    if (queued() && now > due_ + pacing_.max_late_s) {
        next_ = horizon_;  // All of it: to skip ahead would be a jump.
        ++counts_.expired;
    }
    // That is longer than any wait for a chunk, and the robot may have been moved.
    if (!queued() && now > played_at_ + pacing_.max_age_s + pacing_.max_late_s) has_last_ = false;
    if (asked_ && now > asked_->observed + pacing_.max_age_s) {
        asked_.reset();
        ++counts_.expired;
    }
}

}  // namespace qi

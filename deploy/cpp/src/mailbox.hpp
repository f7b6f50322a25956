// Hands the newest value from one thread to one other, and neither ever waits: a triple buffer.
#pragma once

#include <array>
#include <atomic>

namespace qi {

template <class T>
class Mailbox {
public:
    explicit Mailbox(const T& blank) : slots_{blank, blank, blank} {}

    // The writer fills the draft, which holds some older value, and then posts it.
    T& draft() { return slots_[writer_]; }
    void post() { writer_ = between_.exchange(writer_ | kFresh) & ~kFresh; }

    // What was posted last, unless it was taken before. It is the reader's until the next call.
    const T* take() {
        if (!(between_.load() & kFresh)) return nullptr;
        reader_ = between_.exchange(reader_) & ~kFresh;
        return &slots_[reader_];
    }

private:
    static constexpr unsigned kFresh = 4;
    static_assert(std::atomic<unsigned>::is_always_lock_free);

    std::array<T, 3> slots_;
    unsigned writer_ = 0, reader_ = 1;
    std::atomic<unsigned> between_{2};
};

}  // namespace qi

// C++ names and exceptions.
#include <functional>
#include <stdexcept>
#include <thread>

#include "workload.h"

namespace ns {
template <class Key, class Order = std::less<Key>> struct Book {
    NOINLINE long add(Key quantity, uint64_t nanoseconds) {
        nap(nanoseconds);
        sink = sink + quantity; // the line that a test probes
        return sink;
    }
};
} // namespace ns

struct Price {
    long value;
    NOINLINE bool operator<(const Price &other) const { return nap(MS), value < other.value; }
    NOINLINE bool operator<=(const Price &other) const { return nap(MS), value <= other.value; }
    NOINLINE long operator<<(int bits) const { return nap(MS), value << bits; }
    NOINLINE long operator()() const { return value; }
};

NOINLINE void fun(int) { sink = 1; }
NOINLINE void fun(double) { sink = 2; }
NOINLINE void function() { sink = 3; }

static void adds() {
    ns::Book<int> book;
    NEAR_MISS(book.add(101, 0));
    book.add(100, SLOW);
    ns::Book<long>().add(101, SLOW);
    book.add(101, SLOW);
}

static void names() {
    Price low{1}, high{2};
    sink = (low < high) + (low <= high) + (low << 1) + low();
    fun(1);
    fun(1.0);
    function();
}

struct Guard {
    ~Guard() { puts("unwound"); }
};

NOINLINE void fail(bool really) {
    if (really) throw std::runtime_error("thrown");
}

NOINLINE long risky(bool throws, uint64_t nanoseconds) {
    Guard guard;
    nap(nanoseconds);
    fail(throws);
    return sink;
}

static void attempt(bool throws, uint64_t nanoseconds) {
    try {
        risky(throws, nanoseconds);
    } catch (const std::exception &error) {
        printf("caught %s\n", error.what());
    }
}

// The quick call uses the stack slot that the unwound one left behind.
static void throws() {
    attempt(true, 0);
    nap(3 * SLOW);
    NEAR_MISS(attempt(false, 0));
    SLOW_CALL(attempt(false, SLOW));
}

static void throws_in_threads() {
    auto work = [] {
        for (int call = 0; call < 3; call++) attempt(call == 1, 0);
    };
    std::thread first(work), second(work);
    first.join();
    second.join();
}

SCENARIOS(SCENARIO(adds), SCENARIO(names), SCENARIO(throws), SCENARIO(throws_in_threads))

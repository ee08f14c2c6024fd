// C++ names, and a function that returns from a handler.
#include <coroutine>
#include <functional>
#include <stdexcept>
#include <string>

#define KEEP __attribute__((noipa))

volatile long sink;

namespace ns {
template <class Key, class Order = std::less<Key>> struct Book {
    KEEP int add(Key quantity) { return size += static_cast<int>(quantity); }
    int size = 0;
};
template struct Book<int>;
template struct Book<long>;
} // namespace ns

struct Price {
    KEEP bool operator<(const Price &other) const;
    KEEP bool operator<<(int bits) const;
    KEEP long operator()(int scale) const;
    KEEP long operator*(int scale) const;
    KEEP ~Price();
    long ticks;
};
bool Price::operator<(const Price &other) const { return ticks < other.ticks; }
bool Price::operator<<(int bits) const { return ticks << bits != 0; }
long Price::operator()(int scale) const { return ticks + scale; }
long Price::operator*(int scale) const { return ticks * scale; }
Price::~Price() { sink = ticks; }

KEEP void fun(int value) { sink = value; }
KEEP void fun(const char *text) { sink = text[0]; }
KEEP void function() { sink = 1; }
KEEP std::string label(const std::string &name, int width) { return name + std::to_string(width); }
KEEP std::string tagged() { return "text"; }
template <class Value> KEEP Value twice(Value value) { return value + value; }
template short twice(short);

namespace {
KEEP void hidden() { sink = 2; }
} // namespace

KEEP void throws(int value) {
    if (value != 0) {
        throw std::runtime_error("no");
    }
}

KEEP long catches(int value) {
    try {
        throws(value);
    } catch (const std::exception &error) {
        return error.what()[0];
    }
    return 0;
}

struct Task {
    struct promise_type {
        Task get_return_object() { return {}; }
        std::suspend_never initial_suspend() { return {}; }
        std::suspend_never final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() {}
    };
};

Task waits() { co_await std::suspend_always{}; }

int main() { hidden(); }

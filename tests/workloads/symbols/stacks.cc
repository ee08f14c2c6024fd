// A slow call on a second thread, through a virtual function, a template and a lambda.
#include <thread>

#include "../workload.h"

namespace shop {
template <typename Work> NOINLINE void retry(Work work) {
    work();
    sink = sink + 1;
}

struct Handler {
    virtual void handle(int) const = 0;
    virtual ~Handler() = default;
};

template <typename Price> struct Book : Handler {
    NOINLINE Price operator[](int) const {
        burn(100 * MS);
        return {};
    }
    NOINLINE void handle(int level) const override {
        retry([&] { sink = (*this)[level]; });
        sink = sink + 1;
    }
};

NOINLINE void request(const Handler &handler) {
    handler.handle(1);
    sink = sink + 1;
}
} // namespace shop

static void plain() {
    std::thread([] { shop::request(shop::Book<long>()); }).join();
}

SCENARIOS(SCENARIO(plain))

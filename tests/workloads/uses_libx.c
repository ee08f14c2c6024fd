/* Calls into a library that it is linked with, and into one that it loads later. */
#include <dlfcn.h>

#include "workload.h"

int decode(int result, uint64_t nanoseconds);

static void linked(void) {
    NEAR_MISS(decode(1, 0));
    SLOW_CALL(decode(0, SLOW));
    NEAR_MISS(decode(-1, 0));
}

/* Loads the library that LIBRARY names, and calls it a second later. */
static void loads(void) {
    int (*loaded)(int, uint64_t) = (int (*)(int, uint64_t))dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW), "decode");
    nap(5 * SLOW);
    loaded(0, 0);
    decode(-1, 0);
    loaded(-2, 0);
}

SCENARIOS(SCENARIO(linked), SCENARIO(loads))

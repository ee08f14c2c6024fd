/* What the C and C++ workloads share. Each runs the scenario that its first argument names, and prints "done". With HOLD
 * in the environment it first prints "ready" and waits for a line. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))
#define INLINE static inline __attribute__((always_inline))
#define MS 1000000ULL
/* A slow call takes this long, far above any threshold in the tests. */
#define SLOW (200 * MS)

/* Work after a call keeps it from becoming a jump. */
static volatile long sink;

INLINE uint64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000 * MS + (uint64_t)time.tv_nsec;
}

INLINE uint64_t now(void) { return read_clock(CLOCK_MONOTONIC); }

INLINE void nap(uint64_t nanoseconds) {
    struct timespec left = {(time_t)(nanoseconds / (1000 * MS)), (long)(nanoseconds % (1000 * MS))};
    while (nanoseconds && nanosleep(&left, &left)) {}
}

/* Uses this much CPU time, nearly all of it in the calling function. */
INLINE void burn(uint64_t nanoseconds) {
    for (uint64_t end = read_clock(CLOCK_THREAD_CPUTIME_ID) + nanoseconds; read_clock(CLOCK_THREAD_CPUTIME_ID) < end;)
        for (int turn = 0; turn < 20000; turn++) sink = sink * 3 + turn;
}

/* Runs a statement, and prints how long it took if that was a millisecond or more. */
#define TIMED(label, ...)                                                                                              \
    do {                                                                                                               \
        uint64_t began = now();                                                                                        \
        __VA_ARGS__;                                                                                                   \
        uint64_t took = now() - began;                                                                                 \
        if (took >= MS) printf(label " %lu\n", took);                                                                  \
    } while (0)
#define NEAR_MISS(...) TIMED("near", __VA_ARGS__)
#define SLOW_CALL(...) TIMED("slow", __VA_ARGS__)

INLINE void hold(void) {
    if (!getenv("HOLD")) return;
    puts("ready");
    getchar();
}

struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(name) {#name, name}
#define SCENARIOS(...)                                                                                                 \
    int main(int argc, char **argv) {                                                                                  \
        static const struct scenario all[] = {__VA_ARGS__};                                                            \
        setvbuf(stdout, NULL, _IOLBF, 0);                                                                              \
        for (size_t index = 0; argc > 1 && index < sizeof all / sizeof *all; index++) {                                \
            if (strcmp(argv[1], all[index].name)) continue;                                                            \
            hold();                                                                                                    \
            all[index].run();                                                                                          \
            puts("done");                                                                                              \
            return 0;                                                                                                  \
        }                                                                                                              \
        return 2;                                                                                                      \
    }

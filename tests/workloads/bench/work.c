/* The target of `cargo xtask bench recorder`. A steady scenario prints the median time of a round of its work. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>

#include "../workload.h"

#define ROUNDS 61

static int there[2], back[2];

NOINLINE static void mix(long turns) {
    uint64_t state = 1;
    while (turns--) state = (state ^ state >> 7) * 0x9e3779b97f4a7c15;
    sink += (long)state;
}

/* What the trigger times. */
NOINLINE static void func(uint64_t nanoseconds) {
    for (uint64_t end = now() + nanoseconds; now() < end;) mix(1000);
}

static int by_size(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* A round is longer than any timer's period, so that each pays its share. */
static void repeat(void (*round)(void)) {
    uint64_t times[ROUNDS];
    for (int index = 0; index < ROUNDS; index++) {
        uint64_t began = now();
        func(0);
        round();
        times[index] = now() - began;
    }
    qsort(times, ROUNDS, sizeof *times, by_size);
    printf("round %lu\n", times[ROUNDS / 2]);
}

static void compute(void) { mix(8000000); }
static void computes(void) { repeat(compute); }

static void *echo(void *unused) {
    for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;) {}
    return unused;
}

static void converse(void) {
    for (int turn = 0; turn < 100; turn++) {
        char byte = 0;
        mix(80000);
        if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) exit(3);
    }
}

/* Two threads on one CPU, which change places about 15,000 times a second. */
static void switches(void) {
    pthread_t peer;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (sched_setaffinity(0, sizeof one, &one) || pipe(there) || pipe(back) || pthread_create(&peer, NULL, echo, NULL))
        exit(3);
    repeat(converse);
}

static void stalls(void) {
    for (int turn = 0; turn < 9; turn++) {
        nap(400 * MS);
        func(20 * MS);
    }
}

SCENARIOS(SCENARIO(computes), SCENARIO(switches), SCENARIO(stalls))

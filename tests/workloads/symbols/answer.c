/* For each line of input: many fast calls of `request` and a slow one. Then it prints the wall-clock time at which that
 * one ended. */
#include "../workload.h"

static int compare(const void *left, const void *right) {
    return *(const int *)left - *(const int *)right;
}

static NOINLINE void rebuild_index(void) {
    static int keys[2000];
    for (size_t at = 0; at < sizeof keys / sizeof *keys; at++) keys[at] = rand() % 100000;
    qsort(keys, sizeof keys / sizeof *keys, sizeof *keys, compare);
    sink += keys[0];
}

/* The time is read here, since the probe at its exit is part of what is measured. */
static NOINLINE uint64_t request(uint64_t nanoseconds) {
    for (uint64_t end = now() + nanoseconds; now() < end;) rebuild_index();
    return read_clock(CLOCK_REALTIME);
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (getchar() != EOF) {
        for (int turn = 0; turn < 100; turn++) request(0);
        printf("ended %lu\n", request(20 * MS));
    }
}

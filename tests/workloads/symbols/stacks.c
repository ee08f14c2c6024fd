/* Slow calls of `request` whose stacks are known. With HOLD it also waits afterwards, so that it outlives its snapshot. */
#include <signal.h>
#include <sys/mman.h>

#include "../workload.h"

#define LONG (100 * MS)
#define REPEAT_FOR(nanoseconds) \
    for (uint64_t end = read_clock(CLOCK_THREAD_CPUTIME_ID) + (nanoseconds); read_clock(CLOCK_THREAD_CPUTIME_ID) < end;)

static NOINLINE void spin(void) { burn(LONG); }

static NOINLINE void request(void (*work)(void), const char *label) {
    work();
    sink += !label;
}

#define CASE(name, work)                                                                                               \
    static NOINLINE void name(void) {                                                                                  \
        request(work, "");                                                                                             \
        hold();                                                                                                        \
        sink++;                                                                                                        \
    }

INLINE void inlined_step(void) {
    spin(); /* the call of spin */
    sink++;
}

static NOINLINE void parse(void) { inlined_step(); }
CASE(plain, parse)

static NOINLINE int compare(const void *left, const void *right) {
    spin();
    return *(const int *)left - *(const int *)right;
}

static NOINLINE void sort(void) {
    int pair[] = {2, 1};
    qsort(pair, 2, sizeof *pair, compare);
    sink += pair[0];
}
CASE(sorts, sort)

static NOINLINE void tell_time(void) {
    struct timespec time;
    REPEAT_FOR(LONG) for (int turn = 0; turn < 5000; turn++) clock_gettime(CLOCK_MONOTONIC, &time);
}
CASE(clocks, tell_time)

static NOINLINE void call_library(void) {
    REPEAT_FOR(LONG) for (int turn = 0; turn < 50000; turn++) sink += labs(turn);
}
CASE(links, call_library)

static NOINLINE void handler(int number) {
    spin();
    sink += number;
}

static NOINLINE void interrupted(void) {
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    sink++;
}
CASE(signals, interrupted)

static NOINLINE void descend(int depth) {
    if (depth > 1)
        descend(depth - 1);
    else
        spin();
    sink++;
}

static NOINLINE void go_deep(void) { descend(500); }
CASE(deep, go_deep)

static NOINLINE void go_too_deep(void) { descend(20000); }
CASE(too_deep, go_too_deep)

/* Generates a function, which calls its argument, and returns it. Without a frame pointer it clears that register. */
static void *generate(int has_frame_pointer) {
    /* push %rbp; mov %rsp,%rbp; call *%rdi; pop %rbp; ret */
    unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3};
    /* xor %rbp,%rbp */
    if (!has_frame_pointer) memcpy(code + 1, "\x48\x31\xed", 3);
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page + 64, code, sizeof code);
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    return page + 64;
}

typedef void (*generated)(void (*)(void));
static generated outer, inner;

static NOINLINE void between(void) {
    inner(spin);
    sink++;
}

static NOINLINE void compile_and_run(void) {
    outer = (generated)generate(1), inner = (generated)generate(1);
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    if (!map) exit(3);
    fprintf(map, "%lx 8 discarded\n%lx 8 JS:*outer one\n", (unsigned long)outer, (unsigned long)outer);
    fprintf(map, "0x%016lx 0x8 void Inner.run()\n%lx 8 never_ran\n", (unsigned long)inner, (unsigned long)inner + 8);
    fclose(map);
    outer(between);
    sink++;
}
CASE(jit, compile_and_run)

static NOINLINE void run_frameless(void) {
    ((generated)generate(0))(spin);
    sink++;
}
CASE(frameless, run_frameless)

static NOINLINE void hold_secret(void) {
    const char *secret = getenv("SECRET");
    char on_stack[8192], *on_heap = malloc(sizeof on_stack);
    if (!secret || !on_heap) exit(3);
    for (size_t at = 0; at < sizeof on_stack; at++) on_stack[at] = on_heap[at] = secret[at % strlen(secret)];
    __asm__ volatile("" : : "r"(on_stack), "r"(on_heap) : "memory");
    spin();
    nap(20 * MS);
    /* Code with no tables makes the unwinder guess among those bytes. */
    run_frameless();
    __asm__ volatile("" : : "r"(on_stack), "r"(on_heap) : "memory");
    free(on_heap);
}

static NOINLINE void secrets(void) {
    request(hold_secret, getenv("SECRET"));
    hold();
}

SCENARIOS(SCENARIO(plain), SCENARIO(sorts), SCENARIO(clocks), SCENARIO(links), SCENARIO(signals), SCENARIO(deep),
          SCENARIO(too_deep), SCENARIO(jit), SCENARIO(frameless), SCENARIO(secrets))

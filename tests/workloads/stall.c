/* One function, `func`, that is now and then slow, in different ways and places. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

#include "workload.h"

enum work { QUICK, COMPUTE, SLEEP };

NOINLINE void parse(void) { sink++; }

NOINLINE void crunch(void) {
    burn(SLOW);
    sink++;
}

NOINLINE void wait_for_reply(uint64_t nanoseconds) {
    nap(nanoseconds);
    sink++;
}

NOINLINE void serve(enum work work, uint64_t nanoseconds) {
    if (work == COMPUTE) crunch();
    if (work == SLEEP) wait_for_reply(nanoseconds);
    sink++;
}

NOINLINE long func(enum work work, uint64_t nanoseconds) {
    parse();
    serve(work, nanoseconds);
    return ++sink;
}

static void usual(void) {
    for (int call = 0; call < 20; call++) NEAR_MISS(func(QUICK, 0));
}

static void computes(void) {
    usual();
    SLOW_CALL(func(COMPUTE, 0));
}

static void sleeps(void) {
    usual();
    NEAR_MISS(func(SLEEP, 2 * MS));
    SLOW_CALL(func(SLEEP, SLOW));
}

static void *worker(void *unused) {
    pthread_setname_np(pthread_self(), "new\x1b[31mworker");
    sleeps();
    return unused;
}

static void in_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, worker, NULL);
    pthread_join(thread, NULL);
}

static void in_child(void) {
    if (!fork()) {
        printf("child %d\n", getpid());
        func(SLEEP, SLOW);
        _exit(0);
    }
    wait(NULL);
}

static void handler(int number) { sink += func(SLEEP, SLOW) + number; }

NOINLINE void interrupted(void) {
    raise(SIGUSR2);
    sink++;
}

static void in_handler(void) {
    signal(SIGUSR2, handler);
    interrupted();
    sink++;
}

/* Slow calls of different lengths, the slowest two in the middle. */
static void series(void) {
    static const int tens_of_ms[] = {10, 15, 90, 60, 20};
    for (size_t call = 0; call < 5; call++) func(SLEEP, tens_of_ms[call] * 10 * MS);
}

static void repeats(void) {
    for (int call = 0; call < 300; call++) func(SLEEP, SLOW);
}

/* Calls as fast as it can for a second and a half, and then slowly once. */
static void hot(void) {
    long calls = 1;
    for (uint64_t end = now() + 1500 * MS; now() < end; calls++) NEAR_MISS(func(QUICK, 0));
    SLOW_CALL(func(SLEEP, SLOW));
    printf("calls %ld\n", calls);
}

static void *wait_for_end(void *ended) {
    while (getchar() != EOF) {}
    *(volatile int *)ended = 1;
    return NULL;
}

/* Keeps calling until its input is closed. */
static void steady(void) {
    static volatile int ended;
    pthread_t thread;
    pthread_create(&thread, NULL, wait_for_end, (void *)&ended);
    while (!ended) func(SLEEP, MS / 2);
}

NOINLINE void overrun(volatile int *address) { *address = 1; }

static void crashes(void) {
    signal(SIGUSR2, SIG_IGN);
    raise(SIGUSR2);
    overrun((volatile int *)sink);
    sink++;
}

NOINLINE void after_hit(void) {
    burn(SLOW / 2);
    sink++;
}

static void goes_on(void) {
    func(SLEEP, SLOW);
    after_hit();
    nap(SLOW);
}

/* Has a secret, from the environment, all over its stack. */
static void keeps_secret(void) {
    const char *text = getenv("SECRET");
    volatile char secret[2048];
    for (size_t index = 0; text && index < sizeof secret; index++) secret[index] = text[index % strlen(text)];
    computes();
    sleeps();
}

static void address(void) { printf("address %lu\n", (uintptr_t)wait_for_reply); }

SCENARIOS(SCENARIO(usual), SCENARIO(computes), SCENARIO(sleeps), SCENARIO(in_thread), SCENARIO(in_child),
          SCENARIO(in_handler), SCENARIO(series), SCENARIO(repeats), SCENARIO(hot), SCENARIO(steady), SCENARIO(crashes),
          SCENARIO(goes_on), SCENARIO(keeps_secret), SCENARIO(address))

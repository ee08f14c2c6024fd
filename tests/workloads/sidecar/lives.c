/* Processes that come, go and change. */
#include <pthread.h>
#include <sys/wait.h>

#include "../workload.h"

NOINLINE void func(uint64_t nanoseconds) {
    nap(nanoseconds);
    sink++;
}

static void repeats(void) {
    for (int call = 0; call < 300; call++) func(SLOW);
}

static void *exec_again(void *unused) {
    unsetenv("HOLD");
    execl("/proc/self/exe", "again", "repeats", NULL);
    return unused;
}

/* The thread takes the place of the first one. */
static void execs_in_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, exec_again, NULL);
    pthread_join(thread, NULL);
}

/* 5,000 children, one after the other, that make a call each. */
static void forks(void) {
    for (int child = 0; child < 5000; child++) {
        if (!fork()) {
            func(0);
            _exit(0);
        }
        wait(NULL);
    }
    puts("forked");
    getchar();
}

/* Twenty slow calls among many quick ones, and no pause. */
static void bursts(void) {
    for (int burst = 0; burst < 20; burst++) {
        for (int call = 0; call < 5000; call++) NEAR_MISS(func(0));
        func(SLOW / 4);
    }
}

SCENARIOS(SCENARIO(repeats), SCENARIO(execs_in_thread), SCENARIO(forks), SCENARIO(bursts))

/* The target of `cargo xtask bench scale`: that of `bench probes`, with as many threads in all as THREADS says. Each
 * further one makes a quick call twice a second. */
#include <pthread.h>

#include "../bench/calls.c"

static void *serve(void *number) {
    nap((uintptr_t)number % 500 * MS);
    for (;; nap(500 * MS)) starts_push(0);
    return NULL;
}

__attribute__((constructor)) static void start_threads(void) {
    const char *threads = getenv("THREADS");
    for (uintptr_t number = 1; threads && number < strtoul(threads, NULL, 10); number++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, (void *)number)) exit(1);
    }
}

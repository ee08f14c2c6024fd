/* Calls and system calls that differ only in their values. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "workload.h"

struct request {
    long id, size;
    const char *path;
};

NOINLINE int status(int code) { return (int)(sink = code); }
NOINLINE void handle_request(const struct request *request) { sink += request != NULL; }
NOINLINE void handle_requests(void) { sink++; }
NOINLINE void lookup(const char *key) { sink += key != NULL; }

NOINLINE long many(long a, long b, long c, long d, long e, long f, long g, short h) {
    nap(a);
    return sink = b + c + d + e + f + g + h;
}

static void numbers(void) {
    status(11);
    status(-11);
    status(0);
    many(0, 1, 2, 3, 4, 5, 6, -6);
    many(0, 1, 2, 3, 4, 5, 7, 7);
    many(0, 1, 2, 3, 4, 5, 7, -7);
}

static void requests(void) {
    handle_requests();
    handle_request(&(struct request){1, 4097, "/index"});
    handle_requests();
}

static void memory(void) {
    handle_request(&(struct request){1, 4096, "/api/users"});
    handle_request(&(struct request){2, 4097, "/apis"});
    handle_request(&(struct request){3, 4097, "/api/orders"});
    handle_request(NULL);
}

/* A string on a page that this process has not touched. */
static const char *untouched(const char *text) {
    int file = memfd_create("text", 0);
    if (write(file, text, strlen(text) + 1) < 0) abort();
    return mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0);
}

static void strings(void) {
    lookup("user:");
    lookup("user:420");
    lookup(untouched("user:42"));
    lookup((const char *)8);
}

static void opens(void) {
    sink += open("/etc", O_RDONLY) + open("/etcetera/missing", O_RDONLY) + open(untouched("/etc/missing"), O_RDONLY);
}

static void syncs(void) {
    int file = memfd_create("data", 0);
    sink += fsync(file) + fdatasync(file) + syncfs(file);
}

static void sleeps(void) {
    NEAR_MISS(nap(2 * MS));
    SLOW_CALL(nap(SLOW));
}

static void allocates(void) {
    free(malloc(1048576));
    free(malloc(1048577));
}

static void compares(void) {
    static const char zeros[2][100];
    sink += memcmp(zeros[0], zeros[1], 76) + memcmp(zeros[0], zeros[1], 77);
    pthread_mutex_t mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    /* It returns at once, since the mutex is not held. */
    sink += pthread_cond_wait(&condition, &mutex);
}

static void *named(void *name) {
    prctl(PR_SET_NAME, name);
    status(1);
    return NULL;
}

static void threads(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(0, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) abort();
    static char names[][8] = {"io-1", "net-1"};
    for (int index = 0; index < 2; index++) {
        pthread_t thread;
        pthread_create(&thread, NULL, named, names[index]);
        pthread_join(thread, NULL);
    }
    status(2);
}

SCENARIOS(SCENARIO(numbers), SCENARIO(requests), SCENARIO(memory), SCENARIO(strings), SCENARIO(opens), SCENARIO(syncs),
          SCENARIO(sleeps), SCENARIO(allocates), SCENARIO(compares), SCENARIO(threads))

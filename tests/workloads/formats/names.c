/* One slow call, whose functions, thread and source file have names that mean something to HTML, JSON, folded stacks or
 * a terminal. Both of its waits are ended by another thread. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

enum { WAITS = 2, WAIT_US = 100000 };

static sem_t asked, answered;

static void *answer(void *unused) {
    pthread_setname_np(pthread_self(), "<b>\"t\";\033[31m");
    for (int wait = 0; wait < WAITS; wait++) {
        sem_wait(&asked);
        usleep(WAIT_US);
        sem_post(&answered);
    }
    /* It has to be there still for the snapshot. */
    sem_wait(&asked);
    return unused;
}

NOINLINE void ask(void) {
    sem_post(&asked);
    sem_wait(&answered);
}

/* objcopy gives these two their names, which the assembler would not take. */
NOINLINE void markup(void);
NOINLINE void escapes(void);

#line 100 "<i>'file'.c"
void markup(void) { ask(); }
void escapes(void) { ask(); }

NOINLINE void request(int size) {
    if (size) markup();
    escapes();
}

int main(void) {
    pthread_t thread;
    sem_init(&asked, 0, 0);
    sem_init(&answered, 0, 0);
    pthread_create(&thread, NULL, answer, NULL);
    usleep(WAIT_US);
    request(42);
    usleep(WAIT_US);
    sem_post(&asked);
    pthread_join(thread, NULL);
    puts("done");
    return 0;
}

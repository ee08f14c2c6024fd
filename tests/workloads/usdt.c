/* USDT probes: behind semaphores, at several sites, and with every form of argument. */
#define _SDT_HAS_SEMAPHORES 1
#include <pthread.h>
#include <sys/sdt.h>

#include "workload.h"

#define SEMAPHORE(name) volatile unsigned short app_##name##_semaphore __attribute__((section(".probes")))
SEMAPHORE(req_start);
SEMAPHORE(req_end);
SEMAPHORE(forms);

NOINLINE void begin(long id, int kind) {
    if (app_req_start_semaphore) STAP_PROBE2(app, req_start, id, kind);
}

NOINLINE void begin_elsewhere(long id) {
    if (app_req_start_semaphore) STAP_PROBE2(app, req_start, id, 2);
}

NOINLINE void *end(void *id) {
    if (app_req_end_semaphore) STAP_PROBE1(app, req_end, id);
    return NULL;
}

/* Of four requests that overlap, only number 3 is both of kind 2 and slow. It ends on another thread. */
static void requests(void) {
    begin(1, 1);
    begin_elsewhere(3);
    NEAR_MISS(begin(2, 2), end((void *)2));
    nap(SLOW);
    end((void *)1);
    NEAR_MISS(begin(4, 2), end((void *)4));
    pthread_t thread;
    pthread_create(&thread, NULL, end, (void *)3);
    pthread_join(thread, NULL);
}

/* Puts values where the probe's description says that they are, the first being `first`. */
NOINLINE void place_arguments(long first) {
    __asm__ volatile("sub $256, %%rsp; push %%rbp; sub $128, %%rsp; lea 128(%%rsp), %%rbp\n"
                     "mov %0, (%%rsp); movl $-5, 24(%%rsp); mov $1, %%eax; movb $200, -88(%%rbp)\n"
                     STAP_PROBE_ASM(app, forms, 8@(%%rsp) -4@24(%%rsp) 1@-96(%%rbp,%%rax,8) -4@$-9 8@%%xmm0)
                     "add $128, %%rsp; pop %%rbp; add $256, %%rsp"
                     :
                     : "D"(first)
                     : "rax", "memory");
}

static void forms(void) {
    place_arguments(41);
    place_arguments(42);
}

static void semaphore(void) {
    do printf("semaphore %d\n", app_req_start_semaphore);
    while (getchar() != EOF);
}

SCENARIOS(SCENARIO(requests), SCENARIO(forms), SCENARIO(semaphore))

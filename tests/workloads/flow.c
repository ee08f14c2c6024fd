/* Control flow that a timer on a function's entry and exits must survive. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include "workload.h"

NOINLINE long leaf(uint64_t nanoseconds) {
    nap(nanoseconds);
    return ++sink;
}

/* The outermost three of 300 calls are slow. */
NOINLINE long descend(int depth) {
    if (depth == 2) nap(5 * SLOW);
    if (depth < 299) descend(depth + 1);
    return ++sink;
}

static void recursion(void) { descend(0); }

static long (*volatile chosen)(uint64_t) = leaf;

NOINLINE long tail_direct(uint64_t nanoseconds) { return leaf(nanoseconds); }
NOINLINE long tail_pointer(uint64_t nanoseconds) { return chosen(nanoseconds); }
NOINLINE int tail_plt(uint64_t nanoseconds) { return usleep(nanoseconds / 1000); }

static void tail_calls(void) {
    SLOW_CALL(tail_direct(SLOW));
    SLOW_CALL(tail_pointer(SLOW));
    SLOW_CALL(tail_plt(SLOW));
    NEAR_MISS(tail_direct(0));
    NEAR_MISS(tail_pointer(0));
    NEAR_MISS(tail_plt(0));
    leaf(SLOW);
}

static jmp_buf escape;

NOINLINE long leaf_or_escape(uint64_t nanoseconds) {
    if (nanoseconds == 1) longjmp(escape, 1);
    return leaf(nanoseconds) + 1;
}

NOINLINE long handler(uint64_t nanoseconds) { return leaf_or_escape(nanoseconds); }

NOINLINE void dispatch(long (*callee)(uint64_t), uint64_t nanoseconds) {
    if (!setjmp(escape)) sink += callee(nanoseconds);
}

/* One call site for several callees. The return of another must not be taken for that of an abandoned `handler`. */
static void shared_site(void) {
    dispatch(handler, 0);
    nap(SLOW * 2);
    dispatch(handler, 1);
    nap(SLOW * 2);
    dispatch(leaf, 0);
    dispatch(leaf, SLOW * 2);
    SLOW_CALL(dispatch(handler, SLOW));
}

NOINLINE long middle(uint64_t nanoseconds) { return leaf_or_escape(nanoseconds) + 1; }

/* Its frame covers those of earlier calls, and leaves their bytes as they were. */
NOINLINE void roomy(void) {
    volatile char room[4096];
    room[0] = 0;
    nap(SLOW * 3);
    sink += room[0];
}

static void longjmps(void) {
    for (int call = 0; call < 1000; call++) dispatch(middle, 1);
    roomy();
    NEAR_MISS(dispatch(middle, 0));
    SLOW_CALL(dispatch(middle, SLOW));
}

NOINLINE long quits(int really) {
    if (really) syscall(SYS_exit, 0);
    return ++sink;
}

static void *quit(void *unused) { return quits(1) ? unused : NULL; }

/* A thread ends inside a call, and its stack stays as it was. */
static void thread_ends(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, quit, NULL);
    nap(5 * SLOW);
}

static ucontext_t scheduler, tasks[2];

NOINLINE long yields(int task) {
    swapcontext(&tasks[task], &scheduler);
    return ++sink;
}

static void task_main(int task) { sink += yields(task); }

static void *resume_first(void *unused) {
    swapcontext(&scheduler, &tasks[0]);
    return unused;
}

/* Two calls overlap on different stacks. The first is slow, and ends on another thread. */
static void coroutines(void) {
    static char stacks[2][1 << 17];
    for (int task = 0; task < 2; task++) {
        getcontext(&tasks[task]);
        tasks[task].uc_stack = (stack_t){.ss_sp = stacks[task], .ss_size = sizeof *stacks};
        tasks[task].uc_link = &scheduler;
        makecontext(&tasks[task], (void (*)(void))task_main, 1, task);
    }
    swapcontext(&scheduler, &tasks[0]);
    NEAR_MISS(swapcontext(&scheduler, &tasks[1]), swapcontext(&scheduler, &tasks[1]));
    nap(SLOW);
    pthread_t thread;
    pthread_create(&thread, NULL, resume_first, NULL);
    pthread_join(thread, NULL);
}

#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

static void confined(void) {
    puts("confined");
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(write), ALLOW(clock_nanosleep), ALLOW(clock_gettime), ALLOW(exit_group),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) abort();
    SLOW_CALL(leaf(SLOW));
}

NOINLINE int count_frames(void) {
    void *frames[32];
    nap(SLOW);
    return backtrace(frames, 32);
}

static void backtraces(void) { printf("frames %d\n", count_frames()); }

/* `unsized` has no size. `mixed` has data among its code that would read as `ret`, and returns that data. `counts_down`
 * loops to its own first instruction. */
__asm__(".text\n"
        ".globl unsized, mixed, counts_down\n"
        ".type mixed, @function\n"
        "mixed: push %rbx; call leaf; mov 1f(%rip), %eax; jmp 2f\n"
        "1: .byte 0xc3, 0xc3, 0xc3, 0x43\n"
        "2: pop %rbx; ret\n"
        ".size mixed, . - mixed\n"
        ".type counts_down, @function\n"
        "counts_down: push %rdi; mov $100000000, %edi; call leaf; pop %rdi; dec %rdi; jnz counts_down; ret\n"
        ".size counts_down, . - counts_down\n"
        ".type unsized, @function\n"
        "unsized: mov %rdi, %rax; ret\n");
long unsized(long);
int mixed(uint64_t nanoseconds);
void counts_down(long tenths_of_seconds);

static void assembly(void) {
    printf("unsized %ld\nmixed %d\n", unsized(7), mixed(SLOW));
    counts_down(4);
}

SCENARIOS(SCENARIO(recursion), SCENARIO(tail_calls), SCENARIO(shared_site), SCENARIO(longjmps), SCENARIO(coroutines),
          SCENARIO(confined), SCENARIO(backtraces), SCENARIO(assembly), SCENARIO(thread_ends))

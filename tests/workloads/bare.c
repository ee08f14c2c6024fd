/* A program with no libc, so that a snapshot of it holds only this project's code. Its eleventh call of
 * `func` computes, and then sleeps for longer. */
#define NOINLINE __attribute__((noipa))

enum { NANOSLEEP = 35, EXIT = 60 };

static volatile long sink;

static inline __attribute__((always_inline)) void call_kernel(long number, long first, long second) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second) : "rcx", "r11", "memory");
}

NOINLINE void step(void) { sink++; }

NOINLINE void crunch(void) {
    for (int round = 0; round < 100; round++) {
        step();
        for (unsigned long long end = __builtin_ia32_rdtsc() + 100000; __builtin_ia32_rdtsc() < end;) {}
    }
}

NOINLINE void wait_for_reply(void) {
    static const long time[] = {0, 60000000};
    call_kernel(NANOSLEEP, (long)time, 0);
}

NOINLINE long func(int slow) {
    step();
    if (slow) {
        crunch();
        wait_for_reply();
    }
    return ++sink;
}

NOINLINE void run(void) {
    for (int call = 0; call <= 10; call++) func(call == 10);
    call_kernel(EXIT, 0, 0);
}

__asm__(".globl _start\n"
        ".type _start, @function\n"
        "_start: .cfi_startproc; .cfi_undefined rip; call run; ud2; .cfi_endproc\n"
        ".size _start, . - _start\n");

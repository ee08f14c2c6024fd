/* A program with no libc, so that a snapshot of it holds only this project's code. Its eleventh call of
 * `func` computes, and then sleeps for longer. Given an argument, it waits to be attached to first. */
#define NOINLINE __attribute__((noipa))

enum { READ = 0, MUNMAP = 11, NANOSLEEP = 35, EXIT = 60, AT_SYSINFO_EHDR = 33, VDSO_BYTES = 8192 };

static volatile long sink;

static inline __attribute__((always_inline)) void call_kernel(long number, long first, long second, long third) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third) : "rcx", "r11", "memory");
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
    call_kernel(NANOSLEEP, (long)time, 0, 0);
}

NOINLINE long func(int slow) {
    step();
    if (slow) {
        crunch();
        wait_for_reply();
    }
    return ++sink;
}

/* Takes the kernel's code out of the process, and waits for a byte of input. */
static void hold(const long *stack) {
    const long *entry = stack + stack[0] + 2;
    while (*entry++) {}
    for (; entry[0]; entry += 2)
        if (entry[0] == AT_SYSINFO_EHDR) call_kernel(MUNMAP, entry[1], VDSO_BYTES, 0);
    call_kernel(READ, 0, (long)&sink, 1);
}

NOINLINE void run(const long *stack) {
    if (stack[0] > 1) hold(stack);
    for (int call = 0; call <= 10; call++) func(call == 10);
    call_kernel(EXIT, 0, 0, 0);
}

__asm__(".globl _start\n"
        ".type _start, @function\n"
        "_start: .cfi_startproc; .cfi_undefined rip; mov %rsp, %rdi; call run; ud2; .cfi_endproc\n"
        ".size _start, . - _start\n");

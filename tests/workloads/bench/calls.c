/* The target of `cargo xtask bench probes`. It answers each line of its standard input with a line of totals:
 *
 *     fast SITE MILLISECONDS    calls SITE as often as it can, for that long
 *     slow SITE MILLISECONDS    makes one call that takes that long
 */
#include <sys/syscall.h>

#include "../workload.h"

#define THRESHOLD (5 * MS)
/* Calls between two looks at the clock. Under the dearest probe they still take far less than the threshold. */
#define BATCH 64

NOINLINE long lookup(long milliseconds) {
    for (uint64_t end = milliseconds ? now() + (uint64_t)milliseconds * MS : 0; end && now() < end;) {}
    return sink;
}

NOINLINE long update(long value) { return sink = value * 31 + 7; }

/* In assembly, so that no compiler changes the first instruction. Each has a prologue that gcc -O2 often emits, then
 * checks its argument, calls lookup() and update(), and has one exit. */
#define FUNCTION(name, prologue, epilogue)                                                                             \
    long name(long milliseconds);                                                                                      \
    __asm__(".pushsection .text; .p2align 4; .globl " #name "; .type " #name ", @function\n" #name ":\n"               \
            ".cfi_startproc\n" prologue "\n"                                                                           \
            "test %rdi, %rdi; js 1f\n"                                                                                 \
            "call lookup; mov %rax, %rdi; call update; add $1, %rax\n"                                                 \
            "1: " epilogue "; ret\n"                                                                                   \
            ".cfi_endproc; .size " #name ", . - " #name "; .popsection")
#define SAVE "push %rbx; .cfi_adjust_cfa_offset 8; .cfi_offset %rbx, -16; mov %rdi, %rbx"
#define RESTORE "pop %rbx; .cfi_adjust_cfa_offset -8; .cfi_restore %rbx"

FUNCTION(starts_push, SAVE, RESTORE);
FUNCTION(starts_endbr64, "endbr64; " SAVE, RESTORE);
FUNCTION(starts_sub, "sub $24, %rsp; .cfi_adjust_cfa_offset 24; mov %rdi, 8(%rsp)",
         "add $24, %rsp; .cfi_adjust_cfa_offset -24");
FUNCTION(starts_mov, "mov sink(%rip), %rax; " SAVE, RESTORE);

static long call_poll(long milliseconds) { return syscall(SYS_poll, NULL, 0, milliseconds); }

static long call_getppid(long milliseconds) { return syscall(SYS_getppid) + milliseconds; }

static const struct site {
    const char *name;
    long (*call)(long milliseconds);
} sites[] = {
    {"starts_push", starts_push}, {"starts_endbr64", starts_endbr64}, {"starts_sub", starts_sub},
    {"starts_mov", starts_mov},   {"poll", call_poll},                {"getppid", call_getppid},
};

/* Prints the calls made, the CPU nanoseconds that they took, and the most that can have exceeded the threshold. */
static void run(const struct site *site, int slow, long milliseconds) {
    uint64_t calls = 0, possible_hits = 0, cpu = read_clock(CLOCK_THREAD_CPUTIME_ID);
    const int batch = slow ? 1 : BATCH;
    uint64_t began = now();
    const uint64_t end = slow ? 0 : began + (uint64_t)milliseconds * MS;
    do {
        for (int turn = 0; turn < batch; turn++) site->call(slow ? milliseconds : 0);
        uint64_t ended = now();
        calls += batch;
        possible_hits += slow ? 1 : (ended - began) / THRESHOLD;
        began = ended;
    } while (began < end);
    printf("[%lu, %lu, %lu]\n", calls, read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu, possible_hits);
    fflush(stdout);
}

int main(void) {
    char pace[8], name[32];
    long milliseconds;
    while (scanf("%7s %31s %ld", pace, name, &milliseconds) == 3) {
        const struct site *site = sites;
        while (strcmp(site->name, name))
            if (++site == sites + sizeof sites / sizeof *sites) return 2;
        run(site, !strcmp(pace, "slow"), milliseconds);
    }
    return 0;
}

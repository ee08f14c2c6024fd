/* Functions whose arguments, lines and probes the tests look for. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>

#define KEEP __attribute__((noipa))

struct pair { long first, second; };
struct wide { long words[4]; };
enum side { SELL = -1, BUY = 1 };

volatile long sink;
int counter = 7;
__attribute__((section(".probes"))) unsigned short app_req_start_semaphore, app_req_end_semaphore;

KEEP void work(long amount) { sink += amount; }
KEEP int func(int count) { work(count); return -11; }
KEEP void handle_request(void) { work(1); work(2); sink = 0; }
KEEP bool is_ready(unsigned char level, enum side side) { return level > side; }
KEEP long mixed(double price, int count, const char *name) { return (long)price + count + name[0]; }
KEEP long after_pair(struct pair pair, short last) { work(pair.first); return pair.second + last; }
KEEP struct wide make_wide(int seed) { struct wide wide = {{seed, 1, 2, 3}}; return wide; }

KEEP long many(long a, long b, long c, long d, long e, long f, int g, long h) {
    work(a);
    return a + b + c + d + e + f + g + h;
}

static __attribute__((noinline)) long scaled(long factor, long amount) {
    work(amount);
    return amount * factor;
}

static inline __attribute__((always_inline)) void vanishes(long amount) {
    work(amount + 1); /* LINE inlined */
}

long both_ways(long amount) { return sink + amount; }

KEEP long with_cold_part(long amount) {
    if (amount == 12345) {
        extern __attribute__((cold)) void complain(long);
        complain(amount);
        return sink + 3;
    }
    work(amount);
    return sink;
}

__attribute__((cold)) KEEP void complain(long amount) { printf("%ld\n", amount); }

KEEP long by_table(int which, long amount) {
    switch (which) {
    case 0: return amount + sink;
    case 1: return amount * sink;
    case 2: return amount / sink;
    case 3: return amount - sink;
    case 4: return amount ^ sink;
    case 5: return amount % sink;
    default: return 0;
    }
}

KEEP void tail_direct(long amount) { work(amount + 1); }
KEEP void tail_pointer(void (*callee)(long)) { callee(1); }
KEEP int tail_plt(const char *text) { return puts(text); }
KEEP long recursive(long depth) { if (depth) { work(recursive(depth - 1)); } return sink; }

KEEP void serve(long id, int kind) {
    STAP_PROBE2(app, req_start, id, kind);
    /* LINE blank */
    work(id); /* LINE serve */
    vanishes(id);
    STAP_PROBE2(app, req_start, id + 1, 2);
    STAP_PROBE1(app, req_end, id);
    vanishes(kind);
}

int main(int count, char **words) {
    void (*volatile indirect)(long) = tail_direct;
    tail_direct(count);
    indirect(count);
    tail_pointer(work);
    return (int)(scaled(3, count) + scaled(3, sink) + both_ways(count) + tail_plt(words[0]));
}

static long fast(long amount) { return amount + 1; }
static long slow(long amount) { return amount + sink; }
static long (*choose(void))(long) { return counter ? fast : slow; }
long chosen(long amount) __attribute__((ifunc("choose")));
KEEP long calls_chosen(long amount) { return chosen(amount) + 1; }

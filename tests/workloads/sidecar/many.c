/* 1,500 functions that each leave by a jump, and so take a rule and a return site each. One is slow. */
#include "../workload.h"

#define TEN(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) each(n##5) each(n##6) each(n##7) each(n##8) each(n##9)
#define FIFTY(each, a, b, c, d, e) TEN(each, a) TEN(each, b) TEN(each, c) TEN(each, d) TEN(each, e)
#define HUNDRED(each, n) FIFTY(each, n##0, n##1, n##2, n##3, n##4) FIFTY(each, n##5, n##6, n##7, n##8, n##9)
#define FIVE_HUNDRED(each, n) HUNDRED(each, n##0) HUNDRED(each, n##1) HUNDRED(each, n##2) HUNDRED(each, n##3) HUNDRED(each, n##4)
#define ALL(each) FIVE_HUNDRED(each, 1) FIVE_HUNDRED(each, 2) FIVE_HUNDRED(each, 3)

NOINLINE void finish(int number) { nap(number == 3499 ? SLOW : 0); }

#define DEFINE(number) NOINLINE void step_##number(void) { finish(number); }
#define CALL(number) step_##number();

ALL(DEFINE)

static void repeats(void) {
    for (int round = 0; round < 300; round++) {
        ALL(CALL)
        sink++;
    }
}

SCENARIOS(SCENARIO(repeats))

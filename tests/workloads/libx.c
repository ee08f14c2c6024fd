#include "workload.h"

int decode(int result, uint64_t nanoseconds) {
    nap(nanoseconds);
    sink++;
    return result;
}

/* What bpftrace needs beside it to stop a recording: `bpftrace ... | peer PID`. For each hit that it reads, it disables
 * a perf event on PID and prints how long after the hit that was done. Other lines pass through. */
#include <err.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "../workload.h"

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: peer PID");
    struct perf_event_attr attr = {.type = PERF_TYPE_SOFTWARE, .size = sizeof attr, .config = PERF_COUNT_SW_DUMMY};
    int event = (int)syscall(SYS_perf_event_open, &attr, atoi(argv[1]), -1, -1, 0);
    if (event < 0) err(1, "perf_event_open");
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (char line[256]; fgets(line, sizeof line, stdin);) {
        unsigned long hit;
        if (sscanf(line, "{\"event\":\"snapshot\",\"time\":%lu", &hit) != 1) {
            fputs(line, stdout);
            continue;
        }
        if (ioctl(event, PERF_EVENT_IOC_DISABLE, 0)) err(1, "PERF_EVENT_IOC_DISABLE");
        uint64_t frozen = now();
        if (ioctl(event, PERF_EVENT_IOC_ENABLE, 0)) err(1, "PERF_EVENT_IOC_ENABLE");
        printf("{\"event\":\"snapshot\",\"freeze_ns\":%lu}\n", frozen - hit);
    }
    return 0;
}

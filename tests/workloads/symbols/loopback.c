/* Runs a command in a network of its own, which has only loopback: debuginfod cannot be told where to listen. */
#define _GNU_SOURCE
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    if (argc > 1 && !unshare(CLONE_NEWNET) && !ioctl(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCSIFFLAGS, &up))
        execvp(argv[1], argv + 1);
    perror("loopback");
    return 1;
}

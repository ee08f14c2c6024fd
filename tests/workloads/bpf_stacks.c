/* Takes the ids of eBPF programs. Prints the name of each, and whether the kernel gave it a stack of its own for each
 * CPU, which shows in its machine code. */
#define _GNU_SOURCE
#include <linux/bpf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    /* add r9, gs:[this_cpu_off] */
    static const unsigned char finds_stack[] = {0x65, 0x4c, 0x03, 0x0c, 0x25};
    static unsigned char code[1 << 20];
    for (int index = 1; index < argc; index++) {
        union bpf_attr by_id = {.prog_id = (uint32_t)atoi(argv[index])};
        struct bpf_prog_info info = {.jited_prog_len = sizeof code, .jited_prog_insns = (uintptr_t)code};
        long program = syscall(SYS_bpf, BPF_PROG_GET_FD_BY_ID, &by_id, sizeof by_id);
        union bpf_attr ask = {.info = {.bpf_fd = (uint32_t)program, .info_len = sizeof info, .info = (uintptr_t)&info}};
        if (syscall(SYS_bpf, BPF_OBJ_GET_INFO_BY_FD, &ask, sizeof ask) || !info.jited_prog_insns) return 1;
        printf("%s %d\n", info.name, memmem(code, info.jited_prog_len, finds_stack, sizeof finds_stack) != NULL);
    }
    return 0;
}

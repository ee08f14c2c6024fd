/* Functions whose every byte is known. A label named NAME_WHAT marks an address that a test expects. */
#include <sys/sdt.h>
#define FUNCTION(name) .globl name; .type name, @function; name:
#define END(name) .size name, . - name

    .text
FUNCTION(_start)
    call untyped
    call leaves
leaves_site:
    test %eax, %eax
    jz joined_site
    call leaves
joined_site:
    call *%rbx
indirect_site:
    call leaves
vector_site:
    vzeroupper
    hlt
END(_start)

FUNCTION(after_endbr)
    endbr64
after_endbr_entry:
    push %rbx
    call sizeless
    pop %rbx
after_endbr_ret:
    ret
END(after_endbr)

FUNCTION(clobbers)
    sub $24, %rsp
    nopl 0(%rax)
    mov %rsi, %rdi
clobbers_entry:
    call sizeless
    add $24, %rsp
    ret
END(clobbers)

FUNCTION(copies_first)
    rep movsb
    push %rbx
    pop %rbx
    ret
END(copies_first)

FUNCTION(locks_first)
    lock incl (%rdi)
    ret
END(locks_first)

FUNCTION(vector_first)
    vzeroupper
vector_first_entry:
    mov %rdi, %rax
    ret
END(vector_first)

FUNCTION(early_exit)
    push %rbx
    test %edi, %edi
early_exit_taken:
    jz 1f
    call sizeless
    test %eax, %eax
early_exit_fallen:
    js 2f
1:  xor %eax, %eax
    pop %rbx
early_exit_ret:
    ret
2:  ud2
END(early_exit)

FUNCTION(ends_in_loop)
    push %rbx
1:  dec %edi
    jnz 1b
    pop %rbx
ends_in_loop_ret:
    ret
END(ends_in_loop)

FUNCTION(loops_to_start)
    dec %edi
loops_to_start_jump:
    jg loops_to_start
    ret
END(loops_to_start)

FUNCTION(holds_data)
    jmp 1f
holds_data_bytes:
    .byte 0xc3, 0xc3, 0x48, 0xb8
1:  test %edi, %edi
    jz 2f
    call dies
    .byte 0xc3, 0x90
2:  mov (%rdi), %eax
holds_data_ret:
    ret
END(holds_data)

FUNCTION(dies)
    ud2
END(dies)

FUNCTION(leaves)
    test %edi, %edi
    jnz sizeless
    ret
END(leaves)

FUNCTION(retpoline)
    call 2f
1:  pause
    jmp 1b
2:  mov %rdi, (%rsp)
    ret
END(retpoline)

FUNCTION(five_returns)
    .rept 4
    dec %edi
    jnz . + 3
    ret
    .endr
    ret
END(five_returns)

FUNCTION(joins_sibling)
    lea (%rdi, %rsi), %rax
    jmp 1f
END(joins_sibling)

FUNCTION(shares_body)
    mov %rdi, %rax
1:  push %rbx
    pop %rbx
    ret
END(shares_body)

FUNCTION(sizeless)
    mov %rdi, %rax
sizeless_ret:
    ret

    .globl untyped
untyped:
    ret

    .globl untyped_table
untyped_table:
    .quad 0xc3c3c3c3

FUNCTION(forms)
    STAP_PROBE12(app, forms, 8@(%rsp), -4@24(%rsp), 1@-96(%rbp,%rax,8), -4@$-5, 8@%xmm0, -1@%ah, 2@%r9w,
                 -4@4+total(%rip), 8@%rdi, 4@total(,%rax,4), 8f@%rax, 4@absent)
    ret
END(forms)

    .data
total:
    .long 1, 2

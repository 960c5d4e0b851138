/* glibc takes the search path of dlopen, and the meaning of RTLD_NEXT and RTLD_DEFAULT, from the return
 * address. So we must jump to those functions, not call them. Only assembly promises that with every compiler
 * and at every optimisation level.
 *
 * TRAMPOLINE exports a function of up to three arguments. It calls `route` with those, and with the return
 * address as a fourth, and jumps to the function that this gives. */
#pragma once

// clang-format off
#if defined(__x86_64__)
#define ASK_AND_JUMP(route)                                                                                  \
    "  endbr64\n"                                                                                            \
    "  mov (%rsp), %rcx\n"                                                                                   \
    "  push %rdi\n"                                                                                          \
    "  push %rsi\n"                                                                                          \
    "  push %rdx\n"                                                                                          \
    "  call " route "\n"                                                                                     \
    "  pop %rdx\n"                                                                                           \
    "  pop %rsi\n"                                                                                           \
    "  pop %rdi\n"                                                                                           \
    "  jmp *%rax\n"
#elif defined(__aarch64__)
#define ASK_AND_JUMP(route)                                                                                  \
    "  hint #34\n" /* bti c */                                                                               \
    "  stp x29, x30, [sp, #-48]!\n"                                                                          \
    "  stp x0, x1, [sp, #16]\n"                                                                              \
    "  str x2, [sp, #32]\n"                                                                                  \
    "  mov x3, x30\n"                                                                                        \
    "  bl " route "\n"                                                                                       \
    "  mov x16, x0\n"                                                                                        \
    "  ldp x0, x1, [sp, #16]\n"                                                                              \
    "  ldr x2, [sp, #32]\n"                                                                                  \
    "  ldp x29, x30, [sp], #48\n"                                                                            \
    "  br x16\n"
#else
#error "the loader's functions need a stub for this processor"
#endif

#define TRAMPOLINE(name, route)                                                                              \
    __asm__(".pushsection .text\n"                                                                           \
            ".globl " #name "\n"                                                                             \
            ".type " #name ", %function\n"                                                                   \
            ".p2align 4\n"                                                                                   \
            #name ":\n"                                                                                      \
            ".L" #name ":\n"                                                                                 \
            ASK_AND_JUMP(#route)                                                                             \
            ".size " #name ", . - " #name "\n"                                                               \
            ".popsection\n");
// clang-format on

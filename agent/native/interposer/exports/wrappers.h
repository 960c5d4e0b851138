/* In the build for containers that may be suspended, every call of the driver passes a wrapper. That counts
 * the thread in and out, and first wakes the process if it sleeps.
 *
 * A wrapper is a stub that selects its record for the thread and jumps to `wrapper_call`, which passes the
 * arguments on unread. Hooks and exported symbols have theirs from the build. Any other function gets one
 * when it is looked up, so that the calls of a later driver are wrapped too. */
#pragma once

#include "base/base.h"

#define WRAPPER_BYTES 32 /* of a stub, and of a record */

struct wrapper {
    void *function; /* of an exported symbol, NULL until its first call */
    const char *symbol;
    _Atomic int kind;
} __attribute__((aligned(WRAPPER_BYTES)));

// clang-format off
#if defined(__x86_64__)
#define WRAPPER_CODE(record)                                                                                 \
    "  endbr64\n"                                                                                            \
    "  lea " record "(%rip), %r11\n"                                                                         \
    "  mov wrapper_selected@gottpoff(%rip), %rax\n"                                                          \
    "  mov %r11, %fs:(%rax)\n"                                                                               \
    "  jmp wrapper_call\n"
#else
#define WRAPPER_CODE(record)                                                                                 \
    "  hint #34\n" /* bti c */                                                                               \
    "  adrp x16, " record "\n"                                                                               \
    "  add x16, x16, :lo12:" record "\n"                                                                     \
    "  adrp x17, :gottprel:wrapper_selected\n"                                                               \
    "  ldr x17, [x17, :gottprel_lo12:wrapper_selected]\n"                                                    \
    "  mrs x9, tpidr_el0\n"                                                                                  \
    "  str x16, [x9, x17]\n"                                                                                 \
    "  b wrapper_call\n"
#endif

/* Defines a stub with this label, which calls `target`. */
#define WRAPPER(label, name, target)                                                                         \
    __attribute__((used)) struct wrapper record_##name = {.function = target, .symbol = #name};              \
    __asm__(".pushsection .text\n"                                                                           \
            ".p2align 5\n"                                                                                   \
            ".type " label ", %function\n"                                                                   \
            label ":\n"                                                                                      \
            WRAPPER_CODE("record_" #name)                                                                    \
            ".size " label ", . - " label "\n"                                                               \
            ".popsection\n");
// clang-format on

/* Whether the symbol is named as the driver's calls are, in the build that wraps them. */
static inline bool wrapper_is_due(const char *symbol) {
    return WRAPS_EVERY_CALL && symbol[0] == 'c' && symbol[1] == 'u' && symbol[2] >= 'A' && symbol[2] <= 'Z';
}

/* For a function of the driver that has no hook. */
void *wrapper_around(void *function, const char *symbol);
/* The same, but any address that is not in a copy of the driver is returned as it is. */
void *wrapper_if_drivers(void *address, const char *symbol);

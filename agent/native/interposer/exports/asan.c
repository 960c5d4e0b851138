/* A program built with gcc's address sanitizer refuses to start if any library is loaded ahead of the
 * sanitizer's, in case that library replaces malloc. We replace nothing that it watches, so we turn the check
 * off. A program's own defaults and ASAN_OPTIONS still take precedence. */
#include "base/base.h"

EXPORT const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

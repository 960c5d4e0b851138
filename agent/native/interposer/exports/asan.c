/* A program built with gcc's address sanitizer refuses to start if any library is loaded ahead of the
 * sanitizer's, lest that one replace malloc. We replace nothing that it watches. A program's own defaults,
 * and ASAN_OPTIONS, still come before these. */
#include "base/base.h"

EXPORT const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

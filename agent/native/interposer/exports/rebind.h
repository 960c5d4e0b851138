/* Code that is loaded with RTLD_DEEPBIND or dlmopen is isolated from preloaded libraries: the loader binds
 * it straight to the driver, and to glibc's dlsym. We point those of its imports at the hooks. */
#pragma once

#include "base/loader.h"

/* Called before a library is loaded with RTLD_DEEPBIND. */
void rebind_expect_deep_binding(void);
/* Rebinds the library and all that it depends on. It costs little in a process that isolates nothing. */
void rebind_if_isolated(void *handle);
/* The namespace of code that has called our dlsym. */
Lmid_t rebind_namespace_of(const void *caller);

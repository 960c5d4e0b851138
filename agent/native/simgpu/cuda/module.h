#pragma once

#include "object.h"

/* A CUfunction of a module or a CUkernel of a library. Launches accept either. */
struct function {
    struct object object;
    bool spins;
    char name[];
};

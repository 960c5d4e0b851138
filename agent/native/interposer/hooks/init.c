#include "process/mps.h"

CUresult cuInit(unsigned flags) {
    REQUIRE(cuInit);
    return mps_init_driver(flags);
}

/* These read no argument, so one definition suits every signature; cuda.h would object, and is left out. */
enum { CUDA_ERROR_NOT_SUPPORTED = 801 };

#define UNMODELLED(name, version, suffix)                                                                    \
    __attribute__((visibility("default"))) int name##suffix(void) {                                          \
        return CUDA_ERROR_NOT_SUPPORTED;                                                                     \
    }
#define UNMODELLED_TWIN(name, version, suffix) UNMODELLED(name, version, suffix##_ptsz)
#include "unmodelled.def"

#include "base/nvml_library.h"

#define NVML_SYMBOL(name) #name,
static const char *const symbols[] = {NVML_FUNCTIONS(NVML_SYMBOL)};
static struct nvml_copy copies[ROUTES];

struct library nvml_library = {.routes = {&copies[LINKED_ROUTE]},
                               .soname = "libnvidia-ml.so.1",
                               .common_symbol = "nvmlDeviceGetUUID",
                               .private_symbol = "nvmlInit_v2",
                               .symbols = symbols,
                               .symbol_count = COUNT(symbols),
                               .tables = copies};

/* Set by the entry points. */
THREAD_LOCAL struct nvml_copy *nvml_selected;

const struct nvml_copy *nvml_current(void) {
    return nvml_selected == &copies[LINKED_ROUTE] ? &copies[library_linked_route(&nvml_library)]
                                                  : nvml_selected;
}

/* Modules and libraries. Any image loads, and has a kernel of every name. One that begins with the text
 * `memory=BYTES` takes that much of the card, as real code and its global variables do. */
#include "module.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "streams/host_steps.h"

struct module {
    struct object object; /* owns the functions */
    uint64_t bytes;
    LIST_HEAD(, residence) residences;
};

/* A module's memory in one context. It ends with either. */
struct residence {
    struct object object;
    LIST_ENTRY(residence) link;
    struct device *device;
    uint64_t bytes;
};

static bool begins_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static void finalize_residence(void *object) {
    struct residence *residence = object;
    LIST_REMOVE(residence, link);
    device_give_back(residence->device, residence->bytes);
}

static void finalize_module(void *object) {
    struct module *module = object;
    while (!LIST_EMPTY(&module->residences))
        object_destroy(&LIST_FIRST(&module->residences)->object);
}

static CUresult reside(struct module *module, struct context *context) {
    if (module->bytes == 0)
        return CUDA_SUCCESS;
    for (struct residence *each = LIST_FIRST(&module->residences); each; each = LIST_NEXT(each, link))
        if (each->object.owner == &context->object)
            return CUDA_SUCCESS;
    CREATE(residence, KIND_RESIDENCE, &context->object);
    CUresult result = device_take(context->device, module->bytes);
    if (result != CUDA_SUCCESS) {
        object_destroy(&residence->object);
        return result;
    }
    residence->object.finalize = finalize_residence;
    residence->device = context->device;
    residence->bytes = module->bytes;
    LIST_INSERT_HEAD(&module->residences, residence, link);
    return CUDA_SUCCESS;
}

/* A library's memory gets to the card at its first use in a context. */
static CUresult function_reside(const struct function *function, struct context *context) {
    const struct object *home = function->object.owner->owner;
    REQUIRE_OR(!home || home == &context->object, CUDA_ERROR_INVALID_HANDLE);
    return reside((struct module *)function->object.owner, context);
}

static bool loads_eagerly(void) {
    const char *mode = getenv("CUDA_MODULE_LOADING");
    return mode && strcmp(mode, "EAGER") == 0;
}

CUresult function_load(CUfunction handle, struct context *context) {
    FIND(function, KIND_FUNCTION, handle);
    TRY(function_reside(function, context));
    uint64_t *loaded_in = &function->loaded_in[context->device->ordinal];
    if (*loaded_in == context->id)
        return CUDA_SUCCESS;
    *loaded_in = context->id;
    return loads_eagerly() ? CUDA_SUCCESS : context_block(context, (struct tickets){0}, KERNEL_LOAD_NS);
}

/* Parameters come either as pointers to each, or packed in a buffer that `extra` names. All that precede
 * the one asked for are 64 bits wide. */
static CUresult read_parameter(void **parameters, void **extra, int index, void *value, size_t size) {
    const void *source = parameters ? parameters[index] : NULL;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2)
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[1])
            source = (const uint64_t *)extra[1] + index;
    REQUIRE(source);
    memcpy(value, source, size);
    return CUDA_SUCCESS;
}

static float grid_width(const unsigned grid[3], const unsigned block[3]) {
    uint64_t blocks = min_u64(multiply((uint64_t)grid[0] * grid[1], grid[2]), UINT32_MAX);
    uint64_t threads = min_u64(multiply((uint64_t)block[0] * block[1], block[2]), MAX_THREADS_PER_BLOCK);
    uint64_t resident = min_u64(MAX_BLOCKS_PER_MULTIPROCESSOR,
                                MAX_THREADS_PER_MULTIPROCESSOR / round_up(max_u64(threads, 1), WARP_SIZE));
    return (float)min_u64(MULTIPROCESSORS, round_up(blocks, resident) / resident);
}

static uint64_t volume(const unsigned extent[3]) {
    return multiply((uint64_t)extent[0] * extent[1], extent[2]);
}

CUresult function_work(const struct function *function, const unsigned grid[3], const unsigned block[3],
                       void **parameters, void **extra, struct work *work) {
    REQUIRE(!(parameters && extra));
    uint64_t threads = multiply(volume(grid), volume(block));
    *work = (struct work){.duration_ns = max_u64(SHORTEST_KERNEL_NS, multiply(threads, KERNEL_THREAD_NS)),
                          .kernels = 1,
                          .demand.multiprocessors = grid_width(grid, block),
                          .traps = function->traps};
    if (function->spins || function->meets || function->fetches)
        TRY(read_parameter(parameters, extra, 0, &work->duration_ns, sizeof work->duration_ns));
    if (function->fetches) {
        uint32_t percent;
        TRY(read_parameter(parameters, extra, 1, &percent, sizeof percent));
        REQUIRE(percent <= 100);
        work->demand.bandwidth = (float)percent / 100;
    }
    if (function->waits) {
        TRY(read_parameter(parameters, extra, 0, &work->flag, sizeof work->flag));
        TRY(read_parameter(parameters, extra, 1, &work->timeout_ns, sizeof work->timeout_ns));
        TRY(host_steps_check_word(work->flag, sizeof(uint32_t)));
    }
    if (function->meets) {
        TRY(read_parameter(parameters, extra, 1, &work->meeting.id, sizeof work->meeting.id));
        TRY(read_parameter(parameters, extra, 2, &work->meeting.party_count, sizeof(uint32_t)));
    }
    return CUDA_SUCCESS;
}

static CUresult load(enum kind kind, void **handle, const void *image) {
    ENTER();
    REQUIRE(handle && image);
    uint64_t bytes = begins_with(image, "memory=") ? strtoull(strchr(image, '=') + 1, NULL, 10) : 0;
    REQUIRE_OR(bytes < MAX_ALLOCATION_BYTES, CUDA_ERROR_OUT_OF_MEMORY);
    struct context *context = NULL;
    if (kind == KIND_MODULE) { /* A library belongs to no context. */
        TRY(context_current(&context));
        TRY(context_block(context, context->tickets, MODULE_LOAD_NS));
    }
    CREATE(module, kind, context ? &context->object : NULL);
    module->object.finalize = finalize_module;
    module->bytes = round_up(bytes, BLOCK_BYTES);
    CUresult result = context ? reside(module, context) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        *handle = module->object.handle;
    else
        object_destroy(&module->object);
    return result;
}

static CUresult load_file(enum kind kind, void **handle, const char *path) {
    REQUIRE(path);
    FILE *file = fopen(path, "re");
    REQUIRE_OR(file, CUDA_ERROR_FILE_NOT_FOUND);
    char beginning[32];
    beginning[fread(beginning, 1, sizeof beginning - 1, file)] = '\0';
    fclose(file);
    return load(kind, handle, beginning);
}

static CUresult unload(enum kind kind, const void *handle) {
    ENTER();
    FIND(object, kind, handle);
    object_destroy(object);
    return CUDA_SUCCESS;
}

static CUresult get_function(void **handle, enum kind kind, const void *owner_handle, const char *name) {
    ENTER();
    REQUIRE(handle && name);
    FIND(object, kind, owner_handle);
    for (struct object *child = LIST_FIRST(&object->children); child; child = LIST_NEXT(child, siblings)) {
        if (strcmp(((struct function *)child)->name, name) == 0) {
            *handle = child->handle;
            return CUDA_SUCCESS;
        }
    }
    struct function *function = object_create(KIND_FUNCTION, sizeof *function + strlen(name) + 1, object);
    REQUIRE_OR(function, CUDA_ERROR_OUT_OF_MEMORY);
    function->spins = begins_with(name, "spin");
    function->meets = begins_with(name, "meet");
    function->waits = begins_with(name, "wait");
    function->fetches = begins_with(name, "fetch");
    function->traps = begins_with(name, "trap");
    strcpy(function->name, name);
    *handle = function->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return load_file(KIND_MODULE, (void **)module, path);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return load(KIND_MODULE, (void **)module, image);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
    return load(KIND_MODULE, (void **)module, image);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count, CUjit_option *options,
                            void **values) {
    REQUIRE(option_count == 0 || (options && values));
    return load(KIND_MODULE, (void **)module, image);
}

CUresult cuModuleUnload(CUmodule module) {
    return unload(KIND_MODULE, module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return get_function((void **)function, KIND_MODULE, module, name);
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) {
    REQUIRE(mode);
    *mode = loads_eagerly() ? CU_MODULE_EAGER_LOADING : CU_MODULE_LAZY_LOADING;
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options, void **values,
                           unsigned count) {
    REQUIRE((jit_count == 0 || (jit_options && jit_values)) && (count == 0 || (options && values)));
    return load(KIND_LIBRARY, (void **)library, image);
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options, void **values,
                               unsigned count) {
    REQUIRE((jit_count == 0 || (jit_options && jit_values)) && (count == 0 || (options && values)));
    return load_file(KIND_LIBRARY, (void **)library, path);
}

CUresult cuLibraryUnload(CUlibrary library) {
    return unload(KIND_LIBRARY, library);
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    return get_function((void **)kernel, KIND_LIBRARY, library, name);
}

CUresult cuKernelGetFunction(CUfunction *handle, CUkernel kernel) {
    ENTER();
    REQUIRE(handle);
    CURRENT_CONTEXT();
    FIND(function, KIND_FUNCTION, kernel);
    TRY(function_reside(function, context));
    *handle = function->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetName(const char **name, CUfunction handle) {
    ENTER();
    REQUIRE(name);
    FIND(function, KIND_FUNCTION, handle);
    *name = function->name;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetName(const char **name, CUkernel kernel) {
    return cuFuncGetName(name, (CUfunction)kernel);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    static const int attributes[CU_FUNC_ATTRIBUTE_MAX] = {
        [CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = MAX_THREADS_PER_BLOCK,
        [CU_FUNC_ATTRIBUTE_NUM_REGS] = 32,
        [CU_FUNC_ATTRIBUTE_PTX_VERSION] = 10 * COMPUTE_MAJOR + COMPUTE_MINOR,
        [CU_FUNC_ATTRIBUTE_BINARY_VERSION] = 10 * COMPUTE_MAJOR + COMPUTE_MINOR,
        [CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = 48 * KIB,
    };
    ENTER();
    REQUIRE(value && (unsigned)attribute < CU_FUNC_ATTRIBUTE_MAX);
    FIND(function, KIND_FUNCTION, handle);
    *value = attributes[attribute];
    return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel, CUdevice ordinal) {
    TRY(cuDeviceGet(&ordinal, ordinal));
    return cuFuncGetAttribute(value, attribute, (CUfunction)kernel);
}

/* Modules and libraries. Images are never read: any loads, and has a kernel of every name. */
#include "module.h"

#include <string.h>
#include <unistd.h>

#include "context.h"

static CUresult load(enum kind kind, void **handle, const void *image) {
    ENTER();
    REQUIRE(handle && image);
    struct context *context = NULL;
    if (kind == KIND_MODULE) /* A library belongs to no context. */
        TRY(context_current(&context));
    CREATE(object, kind, context ? &context->object : NULL);
    *handle = object->handle;
    return CUDA_SUCCESS;
}

static CUresult load_file(enum kind kind, void **handle, const char *path) {
    REQUIRE_OR(!path || access(path, R_OK) == 0, CUDA_ERROR_FILE_NOT_FOUND);
    return load(kind, handle, path);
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
    function->spins = strncmp(name, "spin", strlen("spin")) == 0;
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
    *mode = CU_MODULE_LAZY_LOADING;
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

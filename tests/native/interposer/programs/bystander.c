/* Never uses CUDA. It prints all that it can see of itself which a preloaded library might have changed. */
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static int entries_in(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void print_lines_with(const char *path, const char *const words[]) {
    char line[4096];
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        for (const char *const *word = words; *word; word++)
            if (strstr(line, *word))
                fputs(line, stdout);
    fclose(file);
}

static void probe(const char *scope, void *handle, const char *symbol) {
    void *found = dlsym(handle, symbol);
    printf("%s %s: found %d, error %d\n", scope, symbol, found != NULL, dlerror() != NULL);
}

int main(void) {
    const char *symbols[] = {"puts", "no_such_thing", "cuMemAlloc_v2", "cudnnCreate",
                             "nvmlDeviceGetMemoryInfo"};
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        probe("default", RTLD_DEFAULT, symbols[i]);
        probe("next", RTLD_NEXT, symbols[i]);
        probe("self", dlopen(NULL, RTLD_NOW), symbols[i]);
    }
    printf("%d descriptors, %d threads\n", entries_in("/proc/self/fd"), entries_in("/proc/self/task"));
    print_lines_with("/proc/self/status", (const char *[]){"Umask", "SigBlk", "SigIgn", "SigCgt", NULL});
    print_lines_with("/proc/self/maps", (const char *[]){"SYSV", "memfd", "libcuda", "libnvidia", NULL});
    return 0;
}

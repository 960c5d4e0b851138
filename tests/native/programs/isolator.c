/* Loads the library at argument 1 with RTLD_DEEPBIND or into a namespace of its own, as argument 2 says, and
 * prints how many bytes its `fill` gets by the route in argument 3. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    if (count != 4)
        return 2;
    void *library = strcmp(arguments[2], "dlmopen") == 0 ? dlmopen(LM_ID_NEWLM, arguments[1], RTLD_LAZY)
                                                         : dlopen(arguments[1], RTLD_LAZY | RTLD_DEEPBIND);
    if (!library)
        return puts(dlerror());
    long (*fill)(const char *) = dlsym(library, "fill");
    printf("%ld\n", fill(arguments[3]));
    return 0;
}

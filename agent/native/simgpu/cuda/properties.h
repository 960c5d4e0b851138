#pragma once

enum {
    MAX_SHARED_BYTES_PER_BLOCK = 99 << 10, /* for a function that opts in to more than the usual 48 KiB */
    SHARED_BYTES_PER_MULTIPROCESSOR = 100 << 10,
};

#pragma once

/* For a function that opts in to more than the usual 48 KiB. */
enum { MAX_SHARED_BYTES_PER_BLOCK = 99 << 10 };

/* The only way for a lower layer to call a higher one. hooks/subsystems.c fills in the table, which is
 * constant and so needs no constructor. */
#pragma once

#include "base/base.h"

extern const struct subsystems {
    bool (*start)(int status_fd);
    void (*stop)(void);
    void (*after_fork)(void); /* in the child */

    /* Some memory is freed without a hooked call: pools shrink at any synchronisation, and the program closes
     * exported descriptors. These two bring the charges up to date, on one GPU or on all. The second is for
     * our own thread: it needs no copy of the driver selected, and may block inside the driver. */
    void (*refresh)(int gpu);
    void (*refresh_in_background)(void);
    /* Makes every allocator give back the memory that it holds on the GPU but does not use. */
    void (*trim)(int gpu);

    /* Whether all the work that was launched has been seen to finish, so that nothing polls the driver. */
    bool (*is_drained)(void);
    /* Tells the arbiter that `memory` in the status has changed. The caller must hold no lock of ours. */
    void (*report_memory)(void);
} subsystems;

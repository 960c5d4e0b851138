"""The interposer's constants. `timing.h` says what each means, and a test holds these to it."""

from fairslice.core.units import MS, SECOND, US

TURN_LAUNCHES = 64
FREE_LAUNCHES = 256
WIDE_WINDOW_NS = 8 * MS
PATIENCE_NS = 1 * SECOND
OTHERS_SLICES_NS = 8 * MS
HEARTBEAT_NS = 50 * MS
HAND_OVER_NS = 150 * US
LATE_NS = 3 * MS
STEP_NS = 1 * MS
STUCK_NS = 100 * MS
STALL_NS = 10 * MS
LONG_KERNEL_NS = 1 * MS
MEAN_SAMPLES = 16
GROWTH_PARTS = 32

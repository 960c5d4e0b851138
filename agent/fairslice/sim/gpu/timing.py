"""The interposer's constants. `timing.h` says what each means, and a test holds these to it."""

from fairslice.core.units import MS, SECOND, US

TURN_LAUNCHES = 64
FREE_LAUNCHES = 256
PATIENCE_NS = 1 * SECOND
OTHERS_SLICES_NS = 8 * MS
SHORT_GAP_NS = 200 * US
LONG_GAP_NS = 1 * MS
HEARTBEAT_NS = 50 * MS
HAND_OVER_NS = 150 * US
LATE_NS = 3 * MS
HABITUAL_GAPS = 4
HASTY_IDLE_NS = 200 * US
STEP_NS = 1 * MS
STUCK_NS = 100 * MS
STALL_NS = 10 * MS
SETTLING_NS = 4 * MS

/* Stream capture. A call that breaks one of its rules fails, and also invalidates the captures concerned. */
#pragma once

#include "../streams/stream.h"

/* 0 unless the stream is capturing. */
uint64_t capture_id(const struct stream *stream);
/* The graph that a capturing stream is building. */
struct graph *capture_graph(const struct stream *stream);
CUresult capture_add(struct stream *stream, struct work work);
/* The stream waits for an event that was recorded in capture `id`, or with 0 outside any. */
CUresult capture_wait(struct stream *stream, uint64_t id, const struct capture_point *point);
void capture_invalidate(uint64_t id);
void capture_drop_stream(struct stream *stream);

/* For anything put on a stream: its capture must be sound, and the legacy stream must not depend on one. */
CUresult capture_check_use(const struct stream *stream);
/* For the calls that the header terms "potentially unsafe", which a thread's capture mode may allow. */
CUresult capture_check_unsafe_call(void);
/* For calls that no mode allows on a capturing stream, or in a context that has one. */
CUresult capture_forbid_on(const struct stream *stream);
CUresult capture_forbid_in(const struct context *context);

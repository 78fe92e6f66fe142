/* The layout of a history file's records, which history/records.py writes and docs/history.md
 * specifies.
 *
 * A record is a segment, or metadata in the same space, followed by a checksum. The low byte of
 * the segment's tags is the record's kind. */
#include "native.h"

/* One record of a history file. Records of one run have the same `run_start`. */
typedef struct {
    struct phcsync_segment_ segment;
    uint32_t run_start, checksum;
} Record;
_Static_assert(sizeof(Record) == 56, "RECORD_BYTES in history/records.py");

/* The kinds from DESCRIPTION_KIND to CONTAINER_KIND are metadata. Long segments begin at
 * LONG_KIND. */
enum { DESCRIPTION_KIND = 0x80, CONTAINER_KIND = 0x84, LONG_KIND = 0x90 };

/* Returns whether a record matches its checksum. */
int is_valid_record(const Record *record);

static inline uint8_t kind_of(const Record *record) { return (uint8_t)record->segment.tags; }
static inline uint32_t epoch_of(const struct phcsync_segment_ *s) { return s->span_epoch >> 32; }

/* A thinned day has long segments, whose span may exceed 32 bits. The word of the bound then
 * holds a mantissa in its low 42 bits, a shift in the next 6, and the top of the span in the
 * last 16. phcsync.h handles only 32-bit spans, so it is given one slice at a time: see slice_of
 * in stored_run.c. */
enum { LONG_MANTISSA_BITS = 42, LONG_BOUND_BITS = 48 };

static inline int is_long(const struct phcsync_segment_ *s)
{
    return (uint8_t)s->tags >= LONG_KIND;
}

/* Returns the span of an ordinary or a long segment. */
static inline uint64_t span_of(const struct phcsync_segment_ *s)
{
    return (uint32_t)s->span_epoch | (is_long(s) ? s->bound_ns >> LONG_BOUND_BITS << 32 : 0);
}

/* Returns whether a record of this kind is a segment. A segment's kind is its status, plus
 * LONG_KIND if it is long, and only statuses that come with a time are stored. */
static inline int is_segment_kind(uint8_t kind)
{
    uint8_t status = kind >= LONG_KIND ? kind - LONG_KIND : kind;

    return status >= PHCSYNC_SETTLED && status <= PHCSYNC_STEPPED;
}

/* A history's records, as scan.c and archive.c read them. history/records.py writes them. */
#include "native.h"

typedef struct {
    struct phcsync_segment_ segment;
    uint32_t run_start, checksum;
} Record;
_Static_assert(sizeof(Record) == 56, "RECORD_BYTES in history/records.py");

enum { DESCRIPTION_KIND = 0x80, CARRIER_KIND = 0x84, LONG_KIND = 0x90 };

int is_sound(const Record *record);

static inline uint8_t kind_of(const Record *record) { return (uint8_t)record->segment.tags; }
static inline uint32_t epoch_of(const struct phcsync_segment_ *s) { return s->span_epoch >> 32; }

/* A thinned day has long segments, which history/records.py packs. phcsync.h knows only those
 * with a span of 32 bits, so it must be given a piece of one: see piece_of in stored_run.c. */
enum { LONG_MANTISSA_BITS = 42, LONG_BOUND_BITS = 48 };

static inline int is_long(const struct phcsync_segment_ *s) { return (uint8_t)s->tags >= LONG_KIND; }

static inline uint64_t span_of(const struct phcsync_segment_ *s)
{
    return (uint32_t)s->span_epoch | (is_long(s) ? s->bound_ns >> LONG_BOUND_BITS << 32 : 0);
}

/* A segment's kind is its status, plus LONG_KIND if it is long. Only those that give a time are kept. */
static inline int is_segment_kind(uint8_t kind)
{
    uint8_t status = kind >= LONG_KIND ? kind - LONG_KIND : kind;

    return status >= PHCSYNC_SETTLED && status <= PHCSYNC_STEPPED;
}

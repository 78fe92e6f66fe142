/* A history's records, as scan.c and archive.c read them. history/records.py writes them. */
#include "native.h"

typedef struct {
    struct phcsync_segment_ segment;
    uint32_t run_start, checksum;
} Record;
_Static_assert(sizeof(Record) == 56, "RECORD_BYTES in history/records.py");

enum { DESCRIPTION_KIND = 0x80, CARRIER_KIND = 0x84 };

int is_sound(const Record *record);

static inline uint8_t kind_of(const Record *record) { return (uint8_t)record->segment.tags; }
static inline uint32_t epoch_of(const struct phcsync_segment_ *s) { return s->span_epoch >> 32; }
static inline uint32_t span_of(const struct phcsync_segment_ *s) { return (uint32_t)s->span_epoch; }

/* A segment's kind is its status. Only segments that give a time are kept. */
static inline int is_segment_kind(uint8_t kind)
{
    return kind >= PHCSYNC_SETTLED && kind <= PHCSYNC_STEPPED;
}

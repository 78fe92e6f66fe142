/* The structures in shared memory, and the reader's handle on them.
 *
 * Each clock has one file, its timeline, which maps counter values to CLOCK_REALTIME by a series
 * of straight lines. docs/shared-memory.md specifies the file, and the daemon writes it from
 * Python. Version 1 is frozen. The rest of the implementation uses these terms:
 *
 *   position     A stamp with its wraps counted, modulo 2^64.
 *   segment      A line over a range of positions, with one bound and one status.
 *   ring         The circular buffer of final segments.
 *   provisional  A segment that lies between two bursts, but that the daemon may still revise.
 *   live line    The extrapolation from the newest burst.
 *   run          Consecutive segments of one epoch, in which the counter ran without a break.
 *   gap          A time that was not recorded, in which the counter may have shown some values.
 *   state        All that changes at each burst. There are two copies, under a seqlock.
 *   RAW          CLOCK_MONOTONIC_RAW, which is never stepped or slewed.
 *   pair         A reading of CLOCK_REALTIME and of RAW at the same instant.
 *   checked      Said of an answer whose bound, unless it is final, has been widened by how far a
 *                pair is from the daemon's prediction of CLOCK_REALTIME. See check.h.
 *   window       The span of time in which a stamp is sought.
 *   candidate    A time at which the counter showed a stamp's value, or may have shown it.
 *   refusal      0 if there is an answer, and otherwise the status that says why there is none.
 *
 * Rates are fixed-point numbers with PHCSYNC_RATE_BITS_ fraction bits. The daemon writes while
 * readers read, so every word that can change must be loaded with PHCSYNC_LOAD_. */
#ifndef PHCSYNC_LAYOUT_H_
#define PHCSYNC_LAYOUT_H_

#ifndef PHCSYNC_H
#error "include phcsync.h, and not the files in phcsync/"
#endif

#define PHCSYNC_MAGIC_ 0x00434e5953434850ULL /* "PHCSYNC" */
#define PHCSYNC_VERSION_ 1
#define PHCSYNC_RATE_BITS_ 48
#define PHCSYNC_MAX_RUNS_ 128
#define PHCSYNC_MAX_PROVISIONAL_ 256

/* The start of a timeline file: where its parts lie, and the seqlock. Only `sequence`, `retired`,
 * `tick_ns` and `may_lack_carry` change once the file exists. */
struct phcsync_header_ {
    uint64_t magic, version, segment_bytes, state_offset, state_bytes, ring_offset;
    uint64_t capacity;   /* of the ring, in segments; a power of two */
    uint64_t stamp_bits; /* a wider value is not a stamp */
    uint64_t sequence;   /* its low bit selects the current copy of the state */
    uint64_t retired;    /* nonzero once the file has been replaced */
    uint64_t wrap_bits;  /* the counter wraps at 2^wrap_bits */
    uint64_t is_phc, hint_offset, hint_count, hint_shift, tick_ns;
    char boot_id[64], identity[192];
    uint64_t may_lack_carry; /* nonzero for an mlx4's counter; see carry.h */
};

/* One line: the position `first + d` has the time `time_ns + (d * rate >> 48)`, for d below the
 * span. */
struct phcsync_segment_ {
    uint64_t first, time_ns, rate, bound_ns;
    uint64_t span_epoch; /* span in the low half, epoch in the high */
    uint64_t tags;       /* status in the low byte, TAI offset in bits 16 to 31 */
};

/* Consecutive segments of one epoch. */
struct phcsync_run_ {
    uint64_t first, span;          /* the positions that it covers */
    uint64_t begin, end;           /* its segments have the ring's numbers begin to end - 1 */
    uint64_t gaps_begin, gaps_end; /* the rows of the state's `runs` that hold the gaps before it */
};

/* An unrecorded time, and the positions that the counter may have shown in it. The daemon works
 * these out in model/gaps.py. */
struct phcsync_gap_ {
    uint64_t first, span, since_ns, until_ns, rate;
    uint64_t tags; /* the timing in the low half; for the high half, see phcsync_needs_window_ */
};

/* A gap's timing: when the counter showed each of its positions. */
enum {
    PHCSYNC_GAP_FROM_START_, /* the first at since_ns, and the others at the rate after it */
    PHCSYNC_GAP_FROM_END_,   /* the last at until_ns, and the others at the rate before it */
    PHCSYNC_GAP_UNTIMED_     /* no sooner than by the first timing, but at any later time */
};

/* The part of a timeline that the daemon rewrites at each burst. */
struct phcsync_state_ {
    uint64_t newest_ns;   /* CLOCK_REALTIME at the newest burst; 0 before the first */
    uint64_t holdover_ns; /* the state is stale once that burst is older than this */
    uint64_t unique_span; /* this many counts from live.first are live, and in no other run */
    uint64_t growth;      /* the rate at which the live bound grows, in ns a count */
    struct phcsync_segment_ live;
    uint64_t live_span;   /* the live line gives LIVE for this many counts, */
    uint64_t reach;       /* and then HOLDOVER up to this many */
    uint64_t drift_limit; /* how fast the oscillator's rate may change, in ppb a second */
    uint64_t ready;       /* 0 if there is no live line */
    uint64_t count;       /* of all segments ever appended to the ring */
    uint64_t run_count, provisional_count;
    uint64_t newest_stamp, newest_raw_ns; /* the counter and RAW at the newest burst */
    /* The system line, which predicts CLOCK_REALTIME from RAW: its time at newest_raw_ns (0 if
     * there is no line), its rate, and how fast the system clock may return to it. */
    uint64_t system_ns, system_rate, system_growth;
    uint64_t recent_span, rival_span; /* see phcsync_lookup_latest_ */
    /* The runs, newest first, and then their gaps. runs[0] ends at the live line's reach. */
    struct phcsync_run_ runs[PHCSYNC_MAX_RUNS_];
    struct phcsync_segment_ provisional[PHCSYNC_MAX_PROVISIONAL_]; /* oldest first */
};

/* The host's bound to UTC is a second file, which all clocks share. It has its own seqlock. */
#define PHCSYNC_UTC_MAGIC_ 0x0043545553434850ULL /* "PHCSUTC" */
#define PHCSYNC_UTC_VERSION_ 1
#define PHCSYNC_UTC_ROWS_ 16384
#define PHCSYNC_UNCOVERED_ (-1) /* the bound of a row for which there was no poll */

struct phcsync_utc_header_ {
    uint64_t magic, version, state_offset, state_bytes, reserved[4];
    uint64_t sequence, retired, more_reserved[6];
    char boot_id[64];
};

/* The result of the last poll of the time daemon, and a table of past bounds. Row i applies from
 * rows_since_ns[i] until the next row begins. */
struct phcsync_utc_state_ {
    int64_t raw_ns, realtime_ns, bound_ns, rate;
    uint64_t growth, overdue_growth, row_count;
    int64_t step_ns, rate_ppb, growth_ppb, state, stratum, terms[6];
    char source[16], reference[64], reason[1024], reserved[32];
    int64_t rows_since_ns[PHCSYNC_UTC_ROWS_], rows_bound_ns[PHCSYNC_UTC_ROWS_];
};

#ifdef __cplusplus
#define PHCSYNC_ASSERT_(fact) static_assert(fact, "the layout of version 1")
#else
#define PHCSYNC_ASSERT_(fact) _Static_assert(fact, "the layout of version 1")
#endif
PHCSYNC_ASSERT_(sizeof(struct phcsync_header_) == 392);
PHCSYNC_ASSERT_(offsetof(struct phcsync_header_, sequence) == 64);
PHCSYNC_ASSERT_(sizeof(struct phcsync_segment_) == 48 && sizeof(struct phcsync_run_) == 48);
PHCSYNC_ASSERT_(sizeof(struct phcsync_gap_) == sizeof(struct phcsync_run_));
PHCSYNC_ASSERT_(offsetof(struct phcsync_state_, live) == 32);
PHCSYNC_ASSERT_(offsetof(struct phcsync_state_, runs) == 192);
PHCSYNC_ASSERT_(sizeof(struct phcsync_state_) == 18624);
PHCSYNC_ASSERT_(sizeof(struct phcsync_utc_header_) == 192);
PHCSYNC_ASSERT_(offsetof(struct phcsync_utc_header_, sequence) == 64);
PHCSYNC_ASSERT_(offsetof(struct phcsync_utc_state_, rows_since_ns) == 1280);

/* ---- The reader's own memory ---- */

#define PHCSYNC_BLOCKS_ 32
#define PHCSYNC_BLOCK_SEGMENTS_ 2048

/* This process's index of where the system clock was stepped back in a timeline.
 * phcsync_index_steps_, in inverse.h, maintains it. The ring is divided into blocks for it. */
struct phcsync_step_index_ {
    uint64_t sequence; /* one more than the sequence of the last state that was indexed */
    uint64_t count;    /* how many segments had been appended to the ring in that state */
    int64_t peak_ns;   /* the latest time before any backward step, or in any run but the newest */
    /* For each block, the number of the last segment that begins at a backward step. */
    int64_t newest[PHCSYNC_BLOCKS_];
};

/* An open clock: pointers into the two mapped files, and validated copies of their sizes. A
 * closed clock is all zeros. */
struct phcsync_clock {
    const struct phcsync_header_ *header_;
    const struct phcsync_state_ *states_[2];
    const struct phcsync_segment_ *ring_;
    const uint16_t *hints_; /* see phcsync_hinted_slot_ */
    uint64_t slot_mask_, hint_mask_, hint_shift_, stamp_mask_, wrap_mask_, bytes_;
    uint64_t raw_shift_ns_; /* how far this process's time namespace shifts RAW */
    uint64_t opened_ns_;    /* distinguishes this clock from an earlier one at the same address */
    struct phcsync_step_index_ step_index_;
    const struct phcsync_utc_header_ *utc_; /* NULL if there was no valid UTC file */
    const struct phcsync_utc_state_ *utc_states_[2];
    uint64_t utc_bytes_;
    uint64_t is_realtime_;    /* set for CLOCK_REALTIME's timeline; see phcsync_locate_itself_ */
    uint64_t stamp_shift_ns_; /* raw_shift_ns_ if the stamps are of a monotonic clock, or else 0 */
};

#endif

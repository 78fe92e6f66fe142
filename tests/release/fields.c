/* Prints each field of a timeline by name, from wherever the header that it is built with has it. */
#include <inttypes.h>
#include <phcsync.h>

#define SHOW(part, field) printf(#part "." #field " %" PRIu64 "\n", (part)->field)
#define SHOW_SEGMENT(part)                                                                    \
    SHOW(part, first), SHOW(part, time_ns), SHOW(part, rate), SHOW(part, bound_ns),           \
        SHOW(part, span_epoch), SHOW(part, tags)

int main(int count, char **arguments)
{
    phcsync_clock clock;

    if (count != 3 || phcsync_open(&clock, arguments[1], arguments[2]))
        return 1;
    const struct phcsync_header_ *header = clock.header_;
    const struct phcsync_state_ *state = clock.states_[header->sequence & 1];
    const struct phcsync_run_ *run = &state->runs[0];
    const struct phcsync_segment_ *live = &state->live, *provisional = &state->provisional[0];
    const struct phcsync_segment_ *settled = &clock.ring_[run->begin];

    SHOW(header, version), SHOW(header, capacity), SHOW(header, stamp_bits);
    SHOW(header, sequence), SHOW(header, retired), SHOW(header, wrap_bits), SHOW(header, is_phc);
    SHOW(header, hint_count), SHOW(header, hint_shift);
    printf("header.boot_id %s\nheader.identity %s\n", header->boot_id, header->identity);
    SHOW(state, newest_ns), SHOW(state, holdover_ns), SHOW(state, unique_span), SHOW(state, growth);
    SHOW(state, live_span), SHOW(state, reach), SHOW(state, drift_limit), SHOW(state, ready);
    SHOW(state, count), SHOW(state, run_count), SHOW(state, provisional_count);
    SHOW(state, newest_stamp), SHOW(state, newest_raw_ns);
    SHOW(run, first), SHOW(run, span), SHOW(run, begin), SHOW(run, end);
    SHOW_SEGMENT(live), SHOW_SEGMENT(provisional), SHOW_SEGMENT(settled);
    return 0;
}

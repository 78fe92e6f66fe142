"""The clock model, which turns readings of a hardware counter into a mapping to system time.

The model does no I/O, starts no thread and reads no clock, so a recorded trace replays exactly.

CLOCK_REALTIME is steered by the time daemon, which makes it a poor frequency reference. The
model therefore works in two *stages*, against CLOCK_MONOTONIC_RAW ("RAW"), which nothing steers.
One stage follows the counter, and the other follows CLOCK_MONOTONIC, which is CLOCK_REALTIME
without its steps. In both, an *offset* is the clock's nanoseconds minus RAW's, and a *rate* is the
frequency offset from RAW in ppb. *Skew* is, as in chrony, the error bound on a rate. A Kalman
filter gives each stage's best estimate, but the error bound never relies on it: the bound is
worst-case, and is built from the measured intervals.

Terms

    stamp      A value of the counter. A *position* is a stamp with its wraps counted.
    reading    One stamp, with the RAW times just before and after it: its *bracket*.
    burst      A few readings taken back to back, with simultaneous *pairs* of RAW and
               CLOCK_REALTIME. By default there are 16 bursts a second.
    sample     What one burst reduces to: each stage's offset at one instant of RAW. A sample
               is *silent* if it has only the system clock's.
    chord      The straight line between two measured offsets of one stage.
    epoch      A period in which the counter ran without a break. A reset, a step of a PHC, a
               suspend or a long outage begins a new one.
    edge       A straight piece of the mapping, between two *vertices* (position, time, error).
               There is usually one edge for each interval between samples.
    segment    A published straight line, in integers, from a range of positions to
               CLOCK_REALTIME, with one error bound. It is made of one or more edges.
    settled    Final. A sample settles within about a second, once later bursts have smoothed
               it. Until then its segments are *provisional*.
    live line  The extrapolation past the newest sample, whose bound grows with age.
    allowance  The configured frequency change that may happen without being observed.

The path of a burst, which `Model` in model.py directs

    1. burst.py        The input: `Burst`, with the `Counter` and the `Settings`.
    2. stages.py       The system stage reduces the pairs to an offset, and makes the sample.
       sample.py       The sample joins the backlog of those that have not settled.
    3. measurement.py  Invalid readings are dropped. The brackets of the rest are intersected.
    4. acceptance.py   The result is compared with the prediction. The burst is accepted, or
                       waits until later ones show an outlier, a jump or a new rate.
    5. stages.py       The counter stage adds an accepted burst to the epoch's filter.
       filter.py       The Kalman filter and smoother, which both stages use.
    6. epoch.py        The epoch rebuilds its provisional segments and live line, and settles
                       the samples that are old enough.
       chain.py        For that, the two stages are combined into edges,
       bound.py        each edge gets its error bound,
       merge.py        and settled edges are merged into as few segments as will fit.
    7. segment.py      The output: `Update`, which `shm/writer.py` publishes.

Steps 2 to 7 need not run at once for a burst that only confirms the live line: see corridor.py.

Beside that path, events.py counts what happened for the metrics, checkpoint.py lets a restarted
sampler continue an epoch, standstill.py records a counter that jumped and then stood still, and
gaps.py reasons about the times that no segment covers.
"""

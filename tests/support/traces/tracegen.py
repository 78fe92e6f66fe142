"""Generates traces of a NIC counter read against the system clocks, and scores the answers.

docs/traces.md gives the formats. Each event is queried twice: 20 us after it, and 1.5 s after it
(or after the end of the sampling gap it fell in).

The model: two free-running oscillators (the host's, which is RAW, and the NIC's), each with an
offset, random-walk FM and a temperature term; CLOCK_REALTIME as a piecewise-linear function of
RAW, with steps; and a register read whose two legs are delayed independently. Each part has its
own random stream, so the sampling pattern can change while clocks and events stay the same.
"""

from __future__ import annotations

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Rng = np.random.RandomState  # not Generator: numpy keeps this one's output the same for ever
Changes = Sequence[tuple[float, float]]  # (when in s, a rate or a step in ns)

TRACE_HEADER = "burst,raw_before_ns,cycles,raw_after_ns,realtime_ns,realtime_raw_ns,step_ns"
TRUTH_HEADER = "cycles,realtime_ns"
QUERY_HEADER = "asked_raw_ns,stamp"
ANSWER_HEADER = "asked_raw_ns,stamp,time_ns,bound_ns,status"

NS = 10**9
DURATION_S = 600
WARMUP_S = 30
EVENTS_PER_S = 100
GRID_S = 0.01  # oscillator frequencies are constant for this long
RAW_EPOCH_NS = 86_400 * NS
REALTIME_EPOCH_NS = 1_700_000_000 * NS
FIRST_ASKING_NS = 20_000
AGAIN_S = 1.5

WANDER = 1e-9  # random-walk FM of each oscillator, per sqrt(second)
HOST_TEMPCO = 0.183e-6  # per kelvin
NIC_TEMPCO = -0.25e-6
BRACKET_FLOOR_NS = 700
PAIR_SIGMA_NS = 20  # noise of a (REALTIME, RAW) pair ...
PAIR_LIMIT_NS = 60  # ... and its hard limit
STEPS = ((150, 1_000_000), (300, -500_000_000), (450, 50_000))  # (about when in s, size in ns)
PHC_STEPS = ((200, 1_000_000), (400, -2 * NS))  # the second step repeats settled stamps
TAI_OFFSET_NS = 37 * NS
RESET_LEAD_S = 0.25  # a reset counter runs for this long before it can be read again
GLITCH_CHANCE = 5e-4  # per reading

# The statuses, guarantees and default settings against which the scorer checks the answers.
TIMED = ("settled", "live", "holdover", "stepped")
STATUSES = (*TIMED, "not_ready", "stale", "out_of_range", "ambiguous", "retired")
SETTLE_S = 1
HOLDOVER_S = 10
ALLOWANCE = 5e-6  # a live bound must cover a rate change this large before a burst shows it


# Scenarios


def no_rates(rng: Rng) -> Changes:
    """Return no rate changes, for a system clock that is not steered."""
    return []


def ntp_rates(rng: Rng) -> Changes:
    """Return a new rate within 1.5 ppm every 1-16 s."""
    changes, when = [], 0.0
    while when < DURATION_S:
        when += rng.uniform(1, 16)
        changes.append((when, rng.uniform(-1.5e-6, 1.5e-6)))
    return changes


def slew_rates(rng: Rng) -> Changes:
    """Return the rate changes of three slews of 500 ppm, each lasting 2-5 s."""
    changes = []
    for when, rate in ((150, 500e-6), (300, -500e-6), (450, 500e-6)):
        start = when + rng.uniform()
        changes += [(start, rate), (start + rng.uniform(2, 5), 0.0)]
    return changes


def fast_slew_rates(rng: Rng) -> Changes:
    """Return the rate changes of six slews at chrony's limit of 83,333 ppm, lasting 0.1-3 s."""
    changes = []
    for i, length in enumerate(np.geomspace(0.1, 3, 6)):
        start = 80 * (i + 1) + rng.uniform()
        changes += [(start, (-1) ** i / 12), (start + length, 0.0)]
    return changes


def usual_legs(rng: Rng, starts: Floats, burst: int, asymmetry_ns: int) -> tuple[Floats, Floats]:
    """Return each read's outbound and return latency in ns, for bursts at `starts` (s)."""
    shape = (starts.size, burst)
    out = leg(rng, shape, BRACKET_FLOOR_NS / 2 + asymmetry_ns)
    return out, leg(rng, shape, BRACKET_FLOOR_NS / 2 - asymmetry_ns)


def moving_legs(rng: Rng, starts: Floats, burst: int, asymmetry_ns: int) -> tuple[Floats, Floats]:
    """Return latencies like `usual_legs`, but bimodal and with a minimum that moves.

    The minimum round trip switches between 2,400 and 2,900 ns every 5-90 s, as with a power state.
    """
    shape = (starts.size, burst)
    switches = np.cumsum(rng.uniform(5, 90, DURATION_S // 5))
    half_floor = (2400 + 500 * (np.searchsorted(switches, starts) % 2)) / 2

    def one(shift_ns: int) -> Floats:
        slow = (rng.uniform(size=shape) < 0.3) * 180
        spread = rng.lognormal(3.5, 0.7, shape)
        return half_floor[:, None] + slow + spread + leg(rng, shape, shift_ns)

    return one(asymmetry_ns), one(-asymmetry_ns)


def leg(rng: Rng, shape: tuple[int, int], floor_ns: float) -> Floats:
    """Return latencies in ns for one direction of a read: floor, jitter, heavy tail, preemption."""
    jitter = rng.gamma(2, 15, shape)
    tail = (rng.uniform(size=shape) < 0.05) * 150 * rng.pareto(2, shape)
    preempted = (rng.uniform(size=shape) < 0.001) * 10 ** rng.uniform(3.5, 5.5, shape)
    return floor_ns + jitter + tail + preempted


@dataclass(frozen=True)
class Scenario:
    """The ways in which a simulated host differs from an undisturbed one."""

    heat: bool = False  # load warms both oscillators from 150 s to 400 s
    rates: Callable[[Rng], Changes] = no_rates  # of CLOCK_REALTIME, on top of its base rate
    steps: Changes = ()  # of CLOCK_REALTIME
    congested: bool = False
    gap_s: tuple[float, float] | None = None  # no bursts between these times
    reset: bool = False  # the counter stops as the gap begins, and restarts from 0 near its end
    steered: bool = False  # the counter is PHC time under a servo
    glitches: bool = False  # rare readings are corrupt
    nominal_khz: int = 156_250
    bits: int = 63
    wrap_s: int | None = None  # when the counter wraps
    legs: Callable[[Rng, Floats, int, int], tuple[Floats, Floats]] = usual_legs
    asymmetry_ns: int = 10  # the counter is latched this long after the middle of an ideal bracket

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1


SCENARIOS = {
    "quiet": Scenario(),
    "thermal": Scenario(heat=True),
    "ntp": Scenario(rates=ntp_rates),
    "slew": Scenario(rates=slew_rates),
    "step": Scenario(steps=STEPS),
    "congestion": Scenario(congested=True),
    "gap": Scenario(gap_s=(300, 360)),
    "wrap": Scenario(bits=48, wrap_s=200),
    "steered": Scenario(steered=True, nominal_khz=1_000_000),
    "reset": Scenario(gap_s=(300, 303), reset=True),
    "fastslew": Scenario(rates=fast_slew_rates),
    "glitch": Scenario(glitches=True),
    "storm": Scenario(
        heat=True,
        rates=ntp_rates,
        steps=STEPS,
        congested=True,
        nominal_khz=1_000_000,
        bits=41,
        wrap_s=250,
        legs=moving_legs,
        asymmetry_ns=300,
    ),
}


# Clocks


def _stream(seed: int, part: int) -> Rng:
    return np.random.RandomState([seed, part])


def _whole(x: Floats) -> Ints:
    return np.floor(x).astype(np.int64)


@dataclass(frozen=True)
class Steering:
    """The offset that steering adds to an oscillator's elapsed nanoseconds.

    At each knot the offset jumps by that knot's step, and then grows at that knot's rate.
    """

    knots: Floats  # ns
    rates: Floats
    steps: Floats

    @classmethod
    def of(cls, rates: Changes, steps: Changes = (), base_rate: float = 0.0) -> Steering:
        """Build a steering from (time in s, new rate) and (time in s, step in ns) pairs."""
        rate_at, step_at = dict([(0.0, 0.0), *rates]), dict(steps)
        times = sorted(rate_at | step_at)
        held = [0.0]
        for when in times:
            held.append(rate_at.get(when, held[-1]))
        sizes = np.array([step_at.get(when, 0) for when in times], float)
        return cls(np.array(times) * NS, base_rate + np.array(held[1:]), sizes)

    def offset(self, at: Floats) -> Floats:
        """Return the total offset at each time, from both slews and steps."""
        slewed = np.concatenate(([0], self.rates[:-1] * np.diff(self.knots)))
        i = np.searchsorted(self.knots, at, side="right") - 1
        offset: Floats = np.cumsum(self.steps + slewed)[i] + self.rates[i] * (at - self.knots[i])
        return offset

    def stepped(self, at: Floats) -> Ints:
        """Return the sum of the steps up to each time."""
        return _whole(np.cumsum(self.steps)[np.searchsorted(self.knots, at, side="right") - 1])

    def step_knots(self) -> Floats:
        return np.asarray(self.knots[self.steps != 0])

    def rate_change_knots(self) -> Floats:
        """Return the times at which the rate changes by more than the allowance."""
        return self.knots[1:][np.abs(np.diff(self.rates)) > ALLOWANCE]


def _oscillator(
    rng: Rng, t: Floats, tempco: float, heat_k: float, heat_tau_s: float
) -> tuple[Floats, float]:
    """Return an oscillator's elapsed ns at true times t (s), and its initial frequency error."""
    kelvin = 0.2 * np.sin(2 * np.pi * (t / rng.uniform(400, 900) + rng.uniform()))
    for start, sign in ((150, 1), (400, -1)):  # load comes on, load goes off
        kelvin -= sign * heat_k * np.expm1(-np.maximum(t - start, 0) / heat_tau_s)
    walk = np.cumsum(rng.normal(0, WANDER * GRID_S**0.5, t.size))
    error = rng.uniform(-25e-6, 25e-6) + walk + tempco * kelvin
    drift = np.concatenate(([0], np.cumsum(error[:-1]) * GRID_S))
    return (t + drift) * NS, error[0]


def _jittered(rng: Rng, steps: Changes) -> Changes:
    """Return the steps, each delayed by a random time of up to a second."""
    return [(when + rng.uniform(), size) for when, size in steps]


def _servo(rng: Rng, t: Floats, nic_ns: Floats) -> Steering:
    """Return the steering of a PHC by a PI servo with ptp4l's gains.

    The servo starts at about 10 s, 30-50 us away from its master, and runs at 1, 2, 4 and 8 Hz in
    turn. The master moves with each step of the PHC, so the servo does not see a step as an error.
    """
    when = 10 + rng.uniform()
    drift_ns = nic_ns - t * NS
    added_ns = rng.choice((-1, 1)) * rng.uniform(30e3, 50e3) - np.interp(when, t, drift_ns)
    rates, integral_ppb = [], 0.0
    while when < DURATION_S:
        interval = 0.5 ** (4 * when // DURATION_S)
        error_ns = np.interp(when, t, drift_ns) + added_ns + rng.normal(0, 25)
        integral_ppb += 0.3 * interval**0.4 * error_ns
        ppb = -(0.7 * interval**-0.3 * error_ns + integral_ppb)
        rates.append((when, ppb / NS))
        wait = interval * rng.uniform(1, 1.02)
        when, added_ns = when + wait, added_ns + ppb * wait
    return Steering.of(rates, _jittered(rng, PHC_STEPS))


class World:
    """A scenario's clocks, as functions of true time in ns. RAW here counts from RAW_EPOCH_NS."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        t = np.arange(round((DURATION_S + 2) / GRID_S), dtype=np.float64) * GRID_S
        self._grid = t * NS
        self._host, error = _oscillator(_stream(seed, 0), t, HOST_TEMPCO, 5 * scenario.heat, 120)
        self._nic, _ = _oscillator(_stream(seed, 1), t, NIC_TEMPCO, 15 * scenario.heat, 60)
        rng = _stream(seed, 2)
        self.system = Steering.of(scenario.rates(rng), _jittered(rng, scenario.steps), -error)
        self.servo = _servo(_stream(seed, 6), t, self._nic) if scenario.steered else Steering.of([])
        self.dead = np.empty(0)  # when a reset counter stops, and when it restarts
        if scenario.reset and scenario.gap_s:
            self.dead = (np.array(scenario.gap_s) - (0, RESET_LEAD_S)) * NS

    def raw(self, at: Floats) -> Floats:
        return np.interp(at, self._grid, self._host)

    def realtime(self, raw: Floats) -> Ints:
        """Return CLOCK_REALTIME at these times of RAW."""
        return REALTIME_EPOCH_NS + _whole(raw + self.system.offset(raw))

    def cycles(self, at: Floats) -> Ints:
        """Return the counter's value at these true times."""
        scenario = self.scenario
        first = REALTIME_EPOCH_NS + TAI_OFFSET_NS if scenario.steered else 10**13
        if scenario.wrap_s is not None:
            first = scenario.mask - scenario.wrap_s * scenario.nominal_khz * 1000
        cycles = first + self._ticks(at)
        if self.dead.size:
            restarted = self._ticks(at) - self._ticks(self.dead)[1]
            cycles = np.where(at < self.dead[1], cycles, restarted)
        return cycles & scenario.mask

    def running(self, at: Floats) -> Bools:
        """Return whether the counter is running at each true time, and not stopped for a reset."""
        return np.not_equal(np.searchsorted(self.dead, at), 1)

    def _ticks(self, at: Floats) -> Ints:
        elapsed = np.interp(at, self._grid, self._nic) + self.servo.offset(at)
        return _whole(elapsed * (self.scenario.nominal_khz / 1e6))


# Traces


@dataclass(frozen=True)
class Trace:
    """The bursts that were sampled from a world, and random events with their true times."""

    world: World
    rate_hz: float
    samples: Ints  # indexed by burst, reading, and column as in TRACE_HEADER
    truth: Ints  # columns as in TRUTH_HEADER
    event_raw: Floats  # of each truth row, from RAW_EPOCH_NS

    @property
    def begun(self) -> Ints:
        """When each burst began, from RAW_EPOCH_NS."""
        return self.samples[:, 0, 1] - RAW_EPOCH_NS

    @property
    def done(self) -> Ints:
        """When each burst ended, from RAW_EPOCH_NS."""
        return self.samples[:, -1, 5] - RAW_EPOCH_NS


def _congestion(rng: Rng, t: Floats) -> tuple[Bools, Floats]:
    """Return, for true times t (s), whether the bus is congested and its standing queue in ns."""
    busy, standing = np.zeros(t.shape, bool), np.zeros(t.shape)
    start = rng.uniform(35, 50)
    while start < DURATION_S:
        end = start + rng.uniform(2, 10)
        inside = (t >= start) & (t < end)
        busy |= inside
        standing[inside] = rng.uniform(100, 600) * (rng.uniform() < 0.5)
        start = end + rng.uniform(10, 40)
    return busy, standing


def _glitch(rng: Rng, cycles: Ints, mask: int) -> Ints:
    """Corrupt rare readings, at most one a burst: torn by 2^32, zero, or all ones."""
    hit = rng.uniform(size=cycles.shape) < GLITCH_CHANCE
    hit &= np.cumsum(hit, axis=1) == 1
    wrong = (cycles + 2**32, cycles - 2**32, np.zeros_like(cycles), np.full_like(cycles, mask))
    return np.where(hit, np.choose(rng.randint(4, size=cycles.shape), wrong) & mask, cycles)


def _sample(world: World, seed: int, burst: int, rate_hz: float, asymmetry_ns: int) -> Ints:
    """Return the rows of a trace, indexed by burst, reading and column."""
    scenario, rng = world.scenario, _stream(seed, 3)
    numbers = np.arange(int(DURATION_S * rate_hz))
    starts = numbers / rate_hz + (1e-3 + rng.exponential(100e-6, numbers.size))  # late wake-ups
    out, back = scenario.legs(rng, starts, burst, asymmetry_ns)
    out[:, 0] += rng.uniform(50, 300, starts.size)  # cold caches
    pair_noise = np.clip(rng.normal(0, PAIR_SIGMA_NS, out.shape), -PAIR_LIMIT_NS, PAIR_LIMIT_NS)
    if scenario.congested:  # mostly on the way back, behind the NIC's DMA writes
        busy, standing = _congestion(_stream(seed, 4), starts)
        out += busy[:, None] * rng.exponential(200, out.shape)
        back += busy[:, None] * rng.exponential(1500, out.shape) + standing[:, None]

    period = out + back + 400  # the clock pair is read in the pause between two reads
    before = starts[:, None] * NS + np.cumsum(period, axis=1) - period
    after = before + out + back
    pair_raw = world.raw(after + 150)
    cycles = world.cycles(before + out)
    columns = (
        np.broadcast_to(numbers[:, None], out.shape),
        RAW_EPOCH_NS + _whole(world.raw(before)),
        _glitch(_stream(seed, 7), cycles, scenario.mask) if scenario.glitches else cycles,
        RAW_EPOCH_NS + _whole(world.raw(after)),
        world.realtime(pair_raw),
        RAW_EPOCH_NS + _whole(pair_raw + pair_noise),
        REALTIME_EPOCH_NS - RAW_EPOCH_NS + world.system.stepped(pair_raw),
    )
    gap_start, gap_end = scenario.gap_s or (0, 0)
    return np.stack(columns, axis=-1)[(starts < gap_start) | (starts >= gap_end)]


def generate(
    scenario: Scenario,
    seed: int,
    burst: int = 8,
    rate_hz: float = 16.0,
    asymmetry_ns: int | None = None,
) -> Trace:
    """Return the trace of a scenario, with `burst` readings in each burst."""
    world = World(scenario, seed)
    if asymmetry_ns is None:
        asymmetry_ns = scenario.asymmetry_ns
    samples = _sample(world, seed, burst, rate_hz, asymmetry_ns)
    events = np.sort(_stream(seed, 5).uniform(0, DURATION_S * NS, DURATION_S * EVENTS_PER_S))
    events = events[world.running(events)]
    event_raw = world.raw(events)
    truth = np.stack((world.cycles(events), world.realtime(event_raw)), axis=-1)
    return Trace(world, rate_hz, samples, truth, event_raw)


@dataclass(frozen=True)
class Queries:
    """The queries about a trace's events, in the order in which they are asked."""

    rows: Ints  # columns as in QUERY_HEADER
    event: Ints  # the truth row asked about
    second: Bools  # whether this is the event's second query


def ask(trace: Trace, again_s: float = AGAIN_S) -> Queries:
    """Return two queries for each event: one at once, and one `again_s` later."""
    happened = _whole(trace.event_raw)
    wait_from = happened.copy()
    for i in np.flatnonzero(np.diff(trace.samples[:, 0, 0]) > 1):  # each sampling gap
        wait_from[(happened > trace.begun[i]) & (happened < trace.done[i + 1])] = trace.done[i + 1]
    again = wait_from + round(again_s * NS)
    kept = np.flatnonzero(again <= trace.done[-1])
    asked = RAW_EPOCH_NS + np.concatenate((happened[kept] + FIRST_ASKING_NS, again[kept]))
    order = np.argsort(asked, kind="stable")
    event = np.tile(kept, 2)[order]
    rows = np.stack((asked[order], trace.truth[event, 0]), axis=-1)
    return Queries(rows, event, order >= kept.size)


def write(trace: Trace, queries: Queries, stem: Path, checked: bool = False) -> None:
    """Write STEM.trace.csv and STEM.queries.csv, the inputs of `phcsyncd replay`.

    With `checked`, each query includes CLOCK_REALTIME, which makes `replay` give checked answers.
    """
    query_header, query_rows = QUERY_HEADER, queries.rows
    if checked:
        realtime_ns = trace.world.realtime((query_rows[:, 0] - RAW_EPOCH_NS).astype(float))
        query_header += ",asked_realtime_ns"
        query_rows = np.column_stack((query_rows, realtime_ns))
    scenario = trace.world.scenario
    preamble = (
        f"# nominal_khz={scenario.nominal_khz}\n# mask={scenario.mask}\n"
        f"# rate_hz={trace.rate_hz:g}\n# pair_ns={PAIR_LIMIT_NS}\n# steered={scenario.steered:d}\n"
    )
    stem.parent.mkdir(parents=True, exist_ok=True)
    for kind, header, rows in (
        ("trace", preamble + TRACE_HEADER, np.concatenate(trace.samples)),
        ("queries", query_header, query_rows),
    ):
        np.savetxt(f"{stem}.{kind}.csv", rows, "%d", ",", header=header, comments="")


# Scoring


@dataclass(frozen=True)
class Answers:
    """The answer to each query. The time and the bound are 0 where an answer has no time."""

    time: Ints
    bound: Ints
    status: NDArray[np.str_]


def _parse_answer(row: list[str], query: list[int]) -> tuple[int, int, str]:
    """Return the time, bound and status in a row of answers. Raise ValueError if it is invalid."""
    asked, stamp, time, bound, status = row
    if [int(asked), int(stamp)] != query:
        raise ValueError("not the query on this line (are the options those it was written with?)")
    if status not in STATUSES:
        raise ValueError(f"unknown status {status!r}")
    if status not in TIMED:
        if time or bound:
            raise ValueError(f"{status} has no time or bound")
        return 0, 0, status
    if not (0 <= int(time) < 2**63 and 0 <= int(bound) < 2**63):
        raise ValueError("time or bound outside 0..2**63-1")
    return int(time), int(bound), status


def read_answers(path: Path, queries: Queries) -> Answers:
    """Read the output of `phcsyncd replay`, and check that it answers exactly these queries."""
    with path.open(newline="") as file:
        rows = list(csv.reader(file))
    if rows[:1] != [ANSWER_HEADER.split(",")]:
        raise ValueError(f"{path}: the header must be {ANSWER_HEADER}")
    if len(rows) - 1 != len(queries.rows):
        raise ValueError(f"{path}: {len(rows) - 1} answers to {len(queries.rows)} queries")
    parsed = []
    for line, (row, query) in enumerate(zip(rows[1:], queries.rows.tolist(), strict=True), 2):
        try:
            parsed.append(_parse_answer(row, query))
        except ValueError as error:
            raise ValueError(f"{path}:{line}: {error}") from None
    return Answers(*(np.array(column) for column in zip(*parsed, strict=True)))


def _any_between(moments: Floats, start: Floats | Ints, end: Floats | Ints) -> Bools:
    """Return whether any of `moments` lies in each interval from `start` to `end`, inclusive."""
    moments = np.sort(moments)
    return np.searchsorted(moments, start) < np.searchsorted(moments, end, side="right")


class Scorer:
    """Compares answers with the true times, and reports their accuracy and broken guarantees.

    Each array has one element for each query. Times are RAW, counted from RAW_EPOCH_NS.
    """

    def __init__(self, trace: Trace, queries: Queries, answers: Answers) -> None:
        self.trace, self.queries, self.answers = trace, queries, answers
        self.asked = queries.rows[:, 0] - RAW_EPOCH_NS
        self.happened = trace.event_raw[queries.event]
        self.true = trace.truth[queries.event, 1]
        self.warm = self.happened >= WARMUP_S * NS
        self.timed = np.isin(answers.status, TIMED)
        self.error = (answers.time - self.true).astype(float)
        self.outside = self.timed & (np.abs(answers.time - self.true) > answers.bound)
        world = trace.world
        self.steps = world.system.step_knots()
        self.phc_steps = world.raw(world.servo.step_knots())
        self.breaks = np.concatenate((self.phc_steps, world.raw(world.dead)))  # between epochs
        self.rate_changes = np.concatenate(
            (world.system.rate_change_knots(), world.raw(world.servo.rate_change_knots()))
        )

    def report(self) -> dict[str, Any]:
        """Return the figures for the first and second queries, and the counts of violations.

        The accuracy figures leave out the warm-up, but the violations of a bound include it.
        """
        settled = self.asked[self._is("settled")]
        return {
            "first": self._figures_by_status(self.warm & ~self.queries.second),
            "second": self._figures_by_status(self.warm & self.queries.second),
            "first_settled_s": round(settled[0] / NS, 3) if settled.size else None,
            "recovery_s": self._recovery(),
            "violations": {name: int(bad.sum()) for name, bad in self.violations().items()},
        }

    def violations(self) -> dict[str, Bools]:
        """Return which answers break each guarantee, excusing what no daemon could avoid."""
        trace, happened, asked = self.trace, self.happened, self.asked
        newest = np.searchsorted(trace.done, asked, side="right") - 1
        silence_s = (asked - trace.done[np.maximum(newest, 0)]) / NS
        following = np.minimum(np.searchsorted(trace.begun, happened), trace.begun.size - 1)
        preceding = np.maximum(np.searchsorted(trace.done, happened) - 1, 0)

        # It takes two bursts to measure a new rate, or to be sure of a new epoch. Until then, a
        # counter that has gone back gives stamps that look settled.
        seen_until = trace.begun[np.maximum(newest - 1, 0)]
        disturbances = np.concatenate((self.steps, self.rate_changes, self.breaks))
        unseen_disturbance = _any_between(disturbances, seen_until, happened)
        unseen_break = _any_between(self.breaks, seen_until, happened)
        # An event at the edge of an epoch has a burst on one side only.
        edge = _any_between(self.breaks, trace.begun[preceding], trace.done[following])
        beside_step = _any_between(self.steps, trace.begun[preceding], trace.done[following])
        near = 2 * NS / trace.rate_hz
        beside_step |= _any_between(self.steps, happened - near, happened + near)
        repeated = edge | self._repeated(near)
        due = self.warm & ~edge & (asked >= trace.done[following] + SETTLE_S * NS)
        fresh = self.warm & ~edge & ~unseen_break & (silence_s < HOLDOVER_S - 0.1)
        expired = (silence_s > HOLDOVER_S + SETTLE_S) & (following > newest)

        final = self._is("settled", "stepped", "ambiguous")
        narrowest = (trace.samples[..., 3] - trace.samples[..., 1]).min()
        return {
            "settled_outside_bound": self.outside & self._is("settled") & ~unseen_break,
            "stepped_outside_bound": self.outside & self._is("stepped") & ~unseen_break,
            "live_outside_bound": self.outside & ~final & ~unseen_disturbance,
            "bound_under_half_bracket": self.timed & (self.answers.bound < narrowest // 2),
            "not_settled": due & ~final,
            "settled_backwards": self._backwards(),
            "needlessly_stepped": self._is("stepped") & ~beside_step,
            "needlessly_ambiguous": self._is("ambiguous") & ~repeated,
            "no_time": fresh & ~self.timed & ~self._is("ambiguous"),
            "not_stale": expired & ~self._is("stale"),
        }

    def _is(self, *statuses: str) -> Bools:
        return np.isin(self.answers.status, statuses)

    def _repeated(self, near: float) -> Bools:
        """Return whether each event is within `near` of a PHC step, or has a stamp that recurs."""
        repeated = np.zeros(self.asked.size, bool)
        sizes = self.trace.world.servo.steps
        for when, size in zip(self.phc_steps, sizes[sizes != 0], strict=True):
            repeated |= np.abs(self.happened - when) <= near + max(-size, 0)
        return repeated

    def _backwards(self) -> Bools:
        """Return whether each settled time is before the previous event's, and should not be."""
        i = np.flatnonzero(self._is("settled") & self.queries.second)
        i = i[np.argsort(self.queries.event[i])]
        backwards = np.zeros(self.asked.size, bool)
        backwards[i[1:]] = (np.diff(self.answers.time[i]) < 0) & (np.diff(self.true[i]) >= 0)
        return backwards

    def _figures_by_status(self, chosen: Bools) -> dict[str, Any]:
        """Return the chosen answers' figures for each status, and for all that have a time."""
        groups = {"timed": self.timed} | {status: self._is(status) for status in STATUSES}
        groups = {name: group & chosen for name, group in groups.items()}
        return {name: self._figures(group) for name, group in groups.items() if group.any()}

    def _figures(self, chosen: Bools) -> dict[str, float]:
        """Return the count of the chosen answers, and statistics of their errors and bounds."""
        if not self.timed[chosen].any():
            return {"count": int(chosen.sum())}
        error, bound = self.error[chosen], self.answers.bound[chosen]
        figures = {
            "rms": np.sqrt(np.mean(error**2)),
            "p99": np.percentile(np.abs(error), 99),
            "max": np.abs(error).max(),
            "mean": error.mean(),
            "sd": error.std(),
            "median_bound": np.median(bound),
            "p99_bound": np.percentile(bound, 99),
        }
        counts = {"count": int(chosen.sum()), "outside_bound": int(self.outside[chosen].sum())}
        return counts | {name: round(float(value), 1) for name, value in figures.items()}

    def _recovery(self) -> list[float | None]:
        """Return the seconds after each step or restart until first answers stay good for a second.

        An answer is good if its error is within 100 ns of the median error, so that the read
        asymmetry does not count. The result is None where the answers never recover.
        """
        first = ~self.queries.second
        usual = np.median(self.error[first & self.timed]) if (first & self.timed).any() else 0
        missed = ~self.timed | (np.abs(self.error - usual) > 100)
        wrong = self.happened[first & missed & ~self._is("ambiguous")]
        restarts = self.trace.world.raw(self.trace.world.dead[1:])
        edges = [*np.sort(np.concatenate((self.steps, self.phc_steps, restarts))), self.asked[-1]]
        times: list[float | None] = []
        for start, end in pairwise(edges):
            bad = np.concatenate(([start], wrong[(wrong >= start) & (wrong < end)], [end]))
            calm = np.flatnonzero(np.diff(bad) >= NS)
            times.append(round(float(bad[calm[0]] - start) / NS, 3) if calm.size else None)
        return times

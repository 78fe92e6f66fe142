"""Simulates hosts that exchange stamped messages, whose true times are known.

Each host has a free-running oscillator, and a system clock that a servo steers. Each link has a
base delay, jitter, queueing and loss. The same settings give the same fleet. The models are
plausible guesses, and not measurements.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Axis = Literal["realtime", "oscillator", "true"]

SECOND = 1_000_000_000
START_NS = 1_800_000_000 * SECOND
#: Clock errors are computed at this spacing, and interpolated in between.
GRID_S = 0.01
STAMP_NOISE_NS = 4.0


@dataclass(frozen=True)
class Settings:
    """The size of a simulated fleet, and the behaviour of its clocks and its network."""

    hosts: int = 8
    seconds: float = 600.0
    seed: int = 1
    degree: int = 4  # peers of a host, on average
    least_rate: float = 10.0  # messages a second for a pair, both directions together
    most_rate: float = 1000.0
    asymmetry_ns: float = 50.0  # standard deviation of half the directions' difference
    episodes: float = 2.0  # standing queues in each direction, per 10 minutes
    longest_episode_s: float = 30.0
    silences: float = 1.0  # pauses of 2 to 20 s for each pair, per 10 minutes
    reroutes: float = 0.0  # the chance that a direction's path grows by 1 us in mid-run
    thermal: float = 1.0  # scales the oscillators' wander
    steering: str = "ntp"  # or "ptp"
    step_ns: int = 5_000_000  # the last host's CLOCK_REALTIME is stepped by this, once


@dataclass(frozen=True)
class Host:
    """A host's oscillator and system clock, each stored as its error from true time on a grid."""

    grid_ns: Floats
    counter_start_ns: int
    oscillator_error_ns: Floats
    realtime_error_ns: Floats
    step_at_ns: float
    step_ns: int

    def read(self, axis: Axis, true_ns: Floats) -> Ints:
        """Read a clock at true times, which are counted from the start of the run."""
        if axis == "true":
            start, error = START_NS, np.zeros(len(true_ns))
        elif axis == "oscillator":
            start, error = (
                self.counter_start_ns,
                np.interp(true_ns, self.grid_ns, self.oscillator_error_ns),
            )
        else:
            start, error = START_NS, np.interp(true_ns, self.grid_ns, self.realtime_error_ns)
            error += self.step_ns * (true_ns >= self.step_at_ns)
        return start + np.rint(true_ns + error).astype(np.int64)


@dataclass(frozen=True)
class Flow:
    """The messages that arrived in one direction of a link, in true time from the run's start."""

    sender: int
    receiver: int
    base_delay_ns: float
    sent_ns: Floats
    received_ns: Floats
    noise_ns: NDArray[np.float32]  # of the sender's stamps, and of the receiver's


@dataclass(frozen=True)
class Fleet:
    """The hosts of a simulation, and the flows between them."""

    hosts: list[Host]
    flows: list[Flow]

    def stamps(self, flow: Flow, axis: Axis) -> tuple[Ints, Ints]:
        """Return a flow's send and receive stamps, each by its own host's clock `axis`."""
        noise = flow.noise_ns * (axis != "true")
        return (
            self.hosts[flow.sender].read(axis, flow.sent_ns + noise[0]),
            self.hosts[flow.receiver].read(axis, flow.received_ns + noise[1]),
        )


def oscillator_error(rng: np.random.Generator, grid_s: Floats, thermal: float) -> Floats:
    """Return a crystal oscillator's accumulated error in nanoseconds at each time of the grid.

    Its frequency error is the sum of a constant, a cooling cycle, the warming from a job that
    starts in mid-run, a random walk and white noise.
    """
    cycle = rng.uniform(50, 300) * np.sin(
        2 * np.pi * (grid_s / rng.uniform(200, 600) + rng.random())
    )
    since_job_s = np.maximum(grid_s - rng.uniform(0, grid_s[-1]), 0)
    warming = rng.uniform(-500, 500) * (1 - np.exp(-since_job_s / 30))
    walk = np.cumsum(rng.normal(0, GRID_S**0.5, len(grid_s)))
    white = rng.normal(0, GRID_S**-0.5, len(grid_s))
    rate_ppb = rng.uniform(-20_000, 20_000) + thermal * (cycle + warming + walk) + white
    return np.asarray(np.cumsum(rate_ppb) * GRID_S, np.float64)


def steered_error(rng: np.random.Generator, free_ns: Floats, steering: str) -> Floats:
    """Return the error in ns of a steered clock whose oscillator has the error `free_ns`.

    A proportional-integral servo changes the clock's rate after each noisy poll.
    """
    if steering == "ptp":
        poll_s, noise_ns, offset_ns, gain, integral_gain = 1.0, 30.0, 100.0, 0.7, 0.3
    else:
        poll_s, noise_ns, offset_ns, gain, integral_gain = (
            float(rng.choice([16, 32, 64])),
            50e3,
            1e6,
            0.33,
            0.03,
        )
    period = round(poll_s / GRID_S)
    free_rate = np.diff(free_ns, prepend=0.0) / GRID_S
    integral_ppb = -float(free_rate[:period].mean())
    error, bias = rng.uniform(-offset_ns, offset_ns, 2)
    errors = np.empty(len(free_ns))
    for start in range(-int(rng.integers(period)), len(errors), period):
        measured_ppb = (error - bias / 4 + rng.normal(0, noise_ns)) / poll_s
        integral_ppb -= integral_gain * measured_ppb
        part = slice(max(start, 0), start + period)
        errors[part] = (
            error + np.cumsum(free_rate[part] + integral_ppb - gain * measured_ppb) * GRID_S
        )
        error = errors[part][-1]
    return errors


def make_host(rng: np.random.Generator, settings: Settings, stepped: bool) -> Host:
    """Return a random host. If `stepped`, its system clock is stepped once in mid-run."""
    grid_s = np.arange(0, settings.seconds + 1, GRID_S)
    free_ns = oscillator_error(rng, grid_s, settings.thermal)
    return Host(
        grid_ns=grid_s * SECOND,
        counter_start_ns=int(rng.integers(SECOND, 10**6 * SECOND)),
        oscillator_error_ns=free_ns,
        realtime_error_ns=steered_error(rng, free_ns, settings.steering),
        step_at_ns=rng.uniform(0.3, 0.7) * settings.seconds * SECOND,
        step_ns=settings.step_ns if stepped else 0,
    )


def choose_pairs(rng: np.random.Generator, hosts: int, degree: int) -> list[tuple[int, int]]:
    """Return the pairs of hosts that exchange messages: a ring, and then random chords."""
    pairs = {(host, host + 1) for host in range(hosts - 1)} | {(0, hosts - 1)}
    while len(pairs) < hosts * min(degree, hosts - 1) // 2:
        first, second = sorted(rng.choice(hosts, 2, replace=False).tolist())
        pairs.add((first, second))
    return sorted(pairs)


def random_intervals(
    rng: np.random.Generator, per_10_minutes: float, longest_s: float, seconds: float
) -> Floats:
    """Return random intervals of 2 s to `longest_s`, as rows of a start and an end in seconds."""
    starts = rng.uniform(0, seconds, rng.poisson(per_10_minutes * seconds / 600))
    return np.column_stack([starts, starts + rng.uniform(2, longest_s, len(starts))])


def make_flow(
    rng: np.random.Generator,
    settings: Settings,
    ends: tuple[int, int],
    base_ns: float,
    rate: float,
    silent: Floats,
) -> Flow:
    """Return the messages from `ends[0]` to `ends[1]`, which are sent at `rate` a second.

    Every message that is sent within one of the intervals `silent` is dropped.
    """
    count = rng.poisson(rate * settings.seconds)
    sent_s = np.sort(rng.uniform(0, settings.seconds, count))
    delay_ns = base_ns + rng.gamma(2, 15, count)  # even an empty path jitters
    queued = rng.random(count) > rng.uniform(0.1, 0.6)
    delay_ns += queued * np.minimum(2_000 * rng.pareto(1.5, count), 5e6)
    lost = rng.random(count) < 0.001
    for start, end in random_intervals(
        rng, settings.episodes, settings.longest_episode_s, settings.seconds
    ):
        inside = (sent_s >= start) & (sent_s < end)
        queue_ns = np.exp(rng.uniform(np.log(1e3), np.log(200e3)))  # this queue never empties
        delay_ns[inside] += queue_ns * (1 + rng.exponential(0.3, inside.sum()))
        lost[inside] |= rng.random(inside.sum()) < 0.05
    for start, end in silent:
        lost |= (sent_s >= start) & (sent_s < end)
    if rng.random() < settings.reroutes:
        delay_ns += 1_000 * (sent_s > rng.uniform(0.2, 0.8) * settings.seconds)
    sent_ns = sent_s[~lost] * SECOND
    noise_ns = STAMP_NOISE_NS * rng.standard_normal((2, len(sent_ns)), np.float32)
    return Flow(*ends, base_ns, sent_ns, sent_ns + delay_ns[~lost], noise_ns)


def simulate(settings: Settings) -> Fleet:
    """Return the fleet that these settings determine."""
    clocks, network = map(np.random.default_rng, np.random.SeedSequence(settings.seed).spawn(2))
    hosts = [
        make_host(clocks, settings, host == settings.hosts - 1) for host in range(settings.hosts)
    ]
    flows = []
    for first, second in choose_pairs(network, settings.hosts, settings.degree):
        base_ns = network.uniform(2_000, 10_000)
        asymmetry_ns = settings.asymmetry_ns * network.normal()
        rate = np.exp(network.uniform(np.log(settings.least_rate), np.log(settings.most_rate)))
        share = network.uniform(0.3, 0.7)
        silent = random_intervals(network, settings.silences, 20, settings.seconds)
        flows.append(
            make_flow(
                network, settings, (first, second), base_ns + asymmetry_ns, rate * share, silent
            )
        )
        flows.append(
            make_flow(
                network,
                settings,
                (second, first),
                base_ns - asymmetry_ns,
                rate * (1 - share),
                silent,
            )
        )
    return Fleet(hosts, flows)

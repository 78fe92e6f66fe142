"""Generates a random host for each seed: its clocks, time daemon, bus and disturbances.

`Host` holds the parameters, and `World` simulates the clocks and the sampler's bursts from them.
Times are nanoseconds of CLOCK_MONOTONIC_RAW from the start of the trace. Each part of a host has
its own random stream, so removing one part leaves the others unchanged.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Changes = list[tuple[float, float]]  # (when, by how much)

S, PPM = 1e9, 1e-6
RAW_ORIGIN, REALTIME_ORIGIN = 5_000 * 10**9, 1_800_000_000 * 10**9
#: The number of readings in a burst.
READINGS = 8
STEERINGS = ("none", "chrony", "chrony_start", "phc2sys", "kernel_pll")
BUSES = ("drifting", "power", "tails", "congested")
DISTURBANCES = ("step", "slew", "smear", "stall", "misses", "preempted", "pause", "migration",
                "reset", "jump", "stuck", "bad_reading", "bad_burst")  # fmt: skip


class RandomStream(np.random.RandomState):
    """The random stream for one named part of the host with this seed."""

    def __init__(self, seed: int, part: str) -> None:
        super().__init__([seed, zlib.crc32(part.encode())])

    def log_uniform(self, low: float, high: float) -> float:
        """Return a log-uniform value between `low` and `high`."""
        return float(low * (high / low) ** self.uniform())

    def signed(self, low: float, high: float) -> float:
        """Return a log-uniform magnitude between `low` and `high`, with a random sign."""
        return self.log_uniform(low, high) * self.pick(-1.0, 1.0)

    def pick(self, *options: Any) -> Any:
        """Return one of the options. Repeating an option makes it more likely."""
        return options[self.randint(len(options))]


@dataclass(frozen=True)
class Host:
    """The parameters of a random host."""

    seed: int
    seconds: int
    khz: int
    bits: int
    rate_hz: int
    bracket_ns: int
    servo_hz: int  # how often ptp4l steers the counter; 0 for a free-running counter
    servo_noise_ns: int
    steering: str  # what steers the system clock: one of STEERINGS
    steering_noise_ns: int
    poll_s: int
    bus: str  # names from BUSES, separated by commas
    disturbances: str  # names from DISTURBANCES, separated by commas

    @classmethod
    def draw(cls, seed: int) -> "Host":
        """Return the host that a seed determines."""
        rng = RandomStream(seed, "host")
        rate_hz = rng.pick(1, 2, 4, 8, 16, 16, 16, 16, 16, 16, 32, 64, 128)
        servo_hz = rng.pick(0, 0, 0, 0, 0, 0, 1, 1, 8, 16, 128)
        khz = 10**6 if servo_hz else round(rng.log_uniform(1e4, 3e6))
        bits = 64 if servo_hz else rng.pick(32, 36, 41, 48, 48, 64)
        while 2**bits / khz / 1e3 < max(2, 16 / rate_hz):  # the daemon refuses a faster wrap
            bits += 1
        steering = rng.pick(*STEERINGS)
        noise_ns = rng.log_uniform(10, 2e3) if steering == "phc2sys" else rng.log_uniform(1e4, 2e6)
        return cls(
            seed, rng.randint(30, 121 if rate_hz <= 16 else 41), khz, bits, rate_hz,
            round(rng.log_uniform(30, 1e5)), servo_hz, round(rng.log_uniform(5, 3e3)),
            steering, round(noise_ns), rng.pick(2, 16, 32, 64, 64),
            ",".join(name for name in BUSES if rng.uniform() < 0.3),
            ",".join(name for name in DISTURBANCES if rng.uniform() < 0.17),
        )  # fmt: skip


def pi_servo(rng: RandomStream, end: float, hz: int, noise_ns: float, error_ns: float) -> Changes:
    """Return the rate changes made by linuxptp's PI servo, with its gains for hardware stamps."""
    kp, ki = min(0.7 * hz**0.3, 0.7 * hz), min(0.3 * hz**-0.4, 0.3 * hz)
    changes, when, integral, ppb = [], rng.uniform(0, S), 0.0, 0.0
    while when < end:
        seen_ns = error_ns + rng.normal(0, noise_ns)
        integral += ki * seen_ns
        old, ppb = ppb, -(kp * seen_ns + integral)
        changes.append((when, (ppb - old) / S))
        wait_s = rng.uniform(1, 1.01) / hz
        when, error_ns = when + wait_s * S, error_ns + ppb * wait_s
    return changes


def chrony(rng: RandomStream, end: float, poll_s: int, noise_ns: float, starting: bool) -> Changes:
    """Return the rate changes that a model of chronyd makes to the system clock.

    The model fits a line to the last 16 samples, and corrects the offset as chrony's reference.c
    and sys_generic.c do. If `starting`, chronyd begins during the trace, with a large offset.
    """
    when = rng.uniform(2, 10) * S if starting else -rng.uniform(20, 21) * poll_s * S
    true_ns = rng.signed(1e5, 1e9) if starting else 0.0
    changes: Changes = []
    samples: Changes = []
    made_ns = rate = 0.0
    while when < end:
        samples = [*samples[-15:], (when, true_ns + rng.normal(0, noise_ns))]
        wait = (2 if starting and len(samples) < 4 else poll_s) * S * rng.uniform(1, 1.02)
        if len(samples) >= 3:
            x, y = np.array(samples).T
            frequency, wanted_ns = np.polyfit(x - when, y, 1)
            offset_ns = wanted_ns - made_ns
            correction = 1.5 * 2 * noise_ns / len(samples) ** 0.5 * wait
            length = max(correction / abs(offset_ns), S, 12 * abs(offset_ns))
            old, rate = rate, frequency + offset_ns / length
            changes.append((when, rate - old))
            made_ns += frequency * wait + offset_ns * min(wait / length, 1)
            if length < wait:
                changes.append((when + length, frequency - rate))
                rate = frequency
        when += wait
    return changes


def kernel_pll(rng: RandomStream, end: float, poll_s: int, noise_ns: float) -> Changes:
    """Return the rate changes that the kernel's PLL makes when timesyncd drives it.

    Each second, the kernel slews away a fixed fraction of the remaining offset.
    """
    poll_s = max(poll_s, 32)
    changes, error_ns, left_ns, frequency, ppb, phase = [], 0.0, 0.0, 0.0, 0.0, rng.uniform()
    for second in range(-8 * poll_s - rng.randint(poll_s), int(end / S)):
        if second % poll_s == int(phase * poll_s):
            left_ns = rng.normal(0, noise_ns) - error_ns
            frequency += left_ns / poll_s
        chunk_ns = left_ns * 4 / poll_s
        old, ppb = ppb, frequency + chunk_ns
        changes.append(((second + phase) * S, (ppb - old) / S))
        error_ns, left_ns = error_ns + ppb, left_ns - chunk_ns
    return changes


class Line:
    """A clock that runs at the rate of CLOCK_MONOTONIC_RAW plus the sum of the changes so far.

    Calling it returns the clock's readings at the given times.
    """

    def __init__(self, changes: Changes) -> None:
        when, change = np.array(sorted([(0.0, 0.0), *((max(t, 0), r) for t, r in changes)])).T
        self.knots, self.rates = when, np.cumsum(change)
        self._gained = np.concatenate(([0], np.cumsum(self.rates[:-1] * np.diff(when))))

    def rate(self, t: Floats) -> Any:
        return self.rates[np.searchsorted(self.knots, t, "right") - 1]

    def __call__(self, t: Floats) -> Any:
        i = np.searchsorted(self.knots, t, "right") - 1
        return t + self._gained[i] + self.rates[i] * (t - self.knots[i])


class World:
    """The true clocks of a `Host`, and the bursts that a sampler would take from them."""

    def __init__(self, host: Host) -> None:
        self.host, self.end = host, host.seconds * S
        self.interval, self.mask = S / host.rate_hz, np.uint64(2**host.bits - 1)
        self.wrap = 2**host.bits / host.khz * 1e6
        self.settling = max(S, 2.5 * self.interval)  # slow sampling needs the interval after, too
        rng = RandomStream(host.seed, "oscillator")
        self.tick = rng.pick(1, 1, 4, 8) if host.servo_hz else 1
        self._first = 1_800_000_037 * 10**9 if host.servo_hz else round(rng.log_uniform(1e9, 1e15))
        grid = np.arange(0, self.end, S / 10)
        warming = rng.signed(1, 100) * np.sin(grid / S / rng.uniform(5, 60)) / 10
        wander = (rng.normal(0, rng.log_uniform(0.1, 1), grid.size) + warming) / S
        self._counter = [(0.0, rng.uniform(-50, 50) * PPM), *zip(grid, wander, strict=True)]
        self._system = [(0.0, rng.uniform(-50, 50) * PPM), *self._steering()]
        if host.servo_hz:
            rng = RandomStream(host.seed, "servo")
            error_ns = rng.pick(0, 0, rng.signed(1e3, 1e5))
            self._counter += pi_servo(rng, self.end, host.servo_hz, host.servo_noise_ns, error_ns)
        #: Steps of the system clock.
        self.steps: Changes = []
        #: Jumps of the counter, in its own nanoseconds. Minus infinity is a reset.
        self.jumps: Changes = []
        #: The (start, end) of each interval in which the sampler does not run.
        self.stalls: Changes = []
        #: The (start, end) of each interval in which the counter's value does not change.
        self.stuck: Changes = []
        #: The times at which disturbances begin and end. Extra stamps are checked near them.
        self.disturbance_times: list[float] = []
        for name in host.disturbances.split(","):
            rng = RandomStream(host.seed, name)
            for _ in range(rng.pick(1, 1, 2, 3)):
                self._disturb(name, rng, rng.uniform(3 * S, self.end - 5 * S))
        self.counter, self.system = Line(self._counter), Line(self._system)
        self._sample()

    def _steering(self) -> Changes:
        """Return the rate changes that the host's time daemon makes to the system clock."""
        host, rng = self.host, RandomStream(self.host.seed, "steering")
        if host.steering == "phc2sys":
            return pi_servo(rng, self.end, rng.pick(1, 1, 16), host.steering_noise_ns, 0)
        if host.steering == "kernel_pll":
            return kernel_pll(rng, self.end, host.poll_s, host.steering_noise_ns)
        if host.steering == "none":
            return []
        return chrony(rng, self.end, host.poll_s, host.steering_noise_ns, "_" in host.steering)

    def _disturb(self, name: str, rng: RandomStream, when: float) -> None:
        """Add the named disturbance at `when`.

        Disturbances of the sampling itself are ignored here, and applied by `_starts` and
        `_sample`.
        """
        until = when + rng.log_uniform(0.05, 15) * S
        if name == "step":
            self.steps.append((when, round(rng.signed(1e3, 1e11))))
        elif name == "slew":
            rate = rng.signed(10, 83_333) * PPM
            self._system += [(when, rate), (until, -rate)]
        elif name == "smear":
            self._system.append((when, rng.pick(-1, 1) / 86_400))
        elif name == "stall":
            self.stalls.append((when, until))
        elif name == "pause":  # RAW stands still while the NIC runs on; NTP corrects it later
            self.jumps.append((when, until - when))
            self.steps.append((when + rng.log_uniform(1e6, 5e9), round(until - when)))
        elif name == "migration":  # another NIC, at another rate
            self.stalls.append((when, when + rng.log_uniform(0.02, 2) * S))
            self.jumps.append((when, rng.signed(1e3, 1e14)))
            self._counter.append((when, rng.signed(1, 100) * PPM))
        elif name in ("reset", "jump"):
            self.jumps.append((when, -np.inf if name == "reset" else rng.signed(100, 4e10)))
        elif name == "stuck":
            self.stuck.append((when, until))
            self.jumps += [(when, 0), (until, rng.pick(0, when - until))]
        else:
            return
        self.disturbance_times += [when, until]

    def stepped(self, t: Floats) -> Any:
        """Return the sum of the system clock's steps up to each time."""
        return sum(((t >= when) * int(size) for when, size in self.steps), np.zeros(t.shape, int))

    def realtime(self, t: Floats) -> Any:
        """Return CLOCK_REALTIME at each time."""
        return REALTIME_ORIGIN + np.floor(self.system(t)).astype(int) + self.stepped(t)

    def stamp(self, t: Floats) -> Any:
        """Return the counter's value at each time."""

        def counts(at: Any) -> Any:
            whole = np.floor(self.counter(at) * self.host.khz / 1e6 / self.tick)
            return whole.astype(np.uint64) * np.uint64(self.tick)

        for start, end in self.stuck:
            t = np.where((t >= start) & (t < end), start, t)
        base, bases = self._first, np.full(t.shape, self._first, np.uint64)
        for when, size in sorted(self.jumps):
            reset = size == -np.inf
            base = 1 - int(counts(when)) if reset else base + round(size * self.host.khz / 1e6)
            bases[t >= when] = base % 2**64
        return (bases + counts(t)) & self.mask

    def _starts(self) -> Floats:
        """Return the start time of each burst, allowing for late wake-ups, misses and stalls."""
        rng = RandomStream(self.host.seed, "sampler")
        disturbances = self.host.disturbances.split(",")
        starts = np.arange(S / 100, self.end, self.interval)
        starts += np.minimum(
            rng.log_uniform(2e4, 1e6) * rng.pareto(2, starts.size), self.interval / 4
        )
        # A step of the system clock wakes the sampler, through its timerfd.
        woken = [when + rng.log_uniform(1e5, 2e6) for when, _ in self.steps]
        if "misses" in disturbances:
            starts = starts[rng.uniform(size=starts.size) > rng.log_uniform(0.01, 0.3)]
        starts = np.sort(np.concatenate((starts, woken)))
        return starts[~within(self.stalls, starts)]

    def _legs(self, starts: Floats) -> Floats:
        """Return the latencies to the counter and back, indexed by direction, burst and reading."""
        host, rng = self.host, RandomStream(self.host.seed, "bus")
        shape = 2, starts.size, READINGS
        share = np.full(shape[1:], rng.uniform(0.02, 0.98))
        extra = rng.gamma(2, rng.log_uniform(0.002, 0.1), shape)
        for name in host.bus.split(","):
            rng = RandomStream(host.seed, name)
            # The bus changes state at random, and `state` numbers the state at each burst.
            state = np.cumsum(
                rng.uniform(size=starts.size) < rng.log_uniform(0.1, 8) / host.rate_hz
            )
            if name == "drifting":
                share[:] = rng.uniform(0.02, 0.98, state[-1] + 1)[state, None]
            elif name == "power":  # the link is slower at times, and the first read wakes it
                extra += rng.choice([0, rng.log_uniform(0.2, 3)], (2, state[-1] + 1))[
                    :, state, None
                ]
                extra[0, :, 0] += rng.log_uniform(1e3, 6e4) / host.bracket_ns
            elif name == "tails":
                extra += (rng.uniform(size=shape) < 0.2) * np.minimum(rng.pareto(1.2, shape), 30)
            elif name == "congested":
                extra[rng.pick(0, 1)] += state[:, None] % 2 * rng.uniform(1, 6, shape[1:])
        return np.asarray((np.stack((share, 1 - share)) + extra) * host.bracket_ns)

    def _sample(self) -> None:
        """Simulate the bursts, and store them in `columns` as the columns of a trace.

        As in the real sampler, a burst takes all its counter readings and then reads the system
        clocks.
        """
        host, rng, starts = self.host, RandomStream(self.host.seed, "pairs"), self._starts()
        out, back = self._legs(starts)
        self.pair_ns = pair_ns = rng.pick(20, 30, 60, 60, 700)
        after = starts[:, None] + np.cumsum(out + back + rng.log_uniform(30, 2e3), axis=1)
        delay = rng.uniform(2e3, 3e4, starts.size)
        if "preempted" in host.disturbances:
            rng = RandomStream(host.seed, "preempted")
            delay += (rng.uniform(size=starts.size) < 0.03) * rng.uniform(1e5, 2e7, starts.size)
        paired = (after[:, -1] + delay)[:, None] + 6 * pair_ns * np.arange(READINGS)
        noise = (rng.uniform(-0.4, 0.4) + rng.uniform(-0.4, 0.4, paired.shape)) * pair_ns
        values, good = self.stamp(after - back), ~within(self.stuck, after).any(axis=1)
        for name in (name for name in host.disturbances.split(",") if name.startswith("bad_")):
            rng = RandomStream(host.seed, name)
            for i in range(rng.randint(8, 24), starts.size, rng.randint(16, 200)):
                # Corrupt a value by flipping a high bit, or by setting all bits. An error smaller
                # than the bracket is not simulated, because nothing could detect it.
                least = int(max(2e6, (after[i, -1] - starts[i]) * 2) * host.khz / 1e6).bit_length()
                flip = np.uint64(1 << rng.randint(least, host.bits))
                which = rng.randint(READINGS) if name == "bad_reading" else slice(None)
                values[i, which] = rng.pick(values[i, which] ^ flip, self.mask)
                good[i] &= name == "bad_reading"
        kept = starts > np.maximum.accumulate(np.concatenate(([0], paired[:-1, -1] + 1e5)))
        raws = np.floor([after - back - out, after, paired + noise]).astype(int) + RAW_ORIGIN
        number, realtime = np.indices(after.shape)[0], self.realtime(paired)
        columns = number, raws[0], values, raws[1], realtime, raws[2], self.stepped(paired)
        self.columns = [column[kept].ravel().tolist() for column in columns]
        #: The start and end times of the bursts that are valid, and that the model could accept.
        self.begun, self.done = starts[kept & good], raws[2][kept & good, -1] - RAW_ORIGIN
        self.half_bracket = ((out + back).min(axis=1) / 2)[kept & good]

    def swing(self, start: float, end: float) -> tuple[float, float]:
        """Return the greatest rise and fall in the system clock's rate against the counter's."""
        knots = np.concatenate(([start], self.system.knots, self.counter.knots))
        knots = np.sort(knots[(knots >= start) & (knots <= end)])
        rate = (1 + self.system.rate(knots)) / (1 + self.counter.rate(knots))
        rise, fall = rate - np.minimum.accumulate(rate), np.maximum.accumulate(rate) - rate
        return rise.max(), fall.max()


def within(spans: Changes, t: Floats) -> Any:
    """Return whether each time lies in any of the (start, end) `spans`."""
    return sum(((t >= a) & (t < b) for a, b in spans), np.zeros(t.shape, int)) > 0


def count(changes: Changes, start: float, end: float) -> int:
    """Return the number of changes from `start` to `end`, inclusive."""
    return sum(start <= when <= end for when, _ in changes)

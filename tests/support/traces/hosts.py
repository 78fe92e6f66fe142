"""A random host for each seed: its clocks, its time daemon, its bus and its upsets.

Times are nanoseconds of CLOCK_MONOTONIC_RAW from the trace's start. Each part of a host has its own
random stream, so one can be taken away and leave the others as they were.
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
READINGS = 8
STEERINGS = ("none", "chrony", "chrony_start", "phc2sys", "kernel_pll")
BUSES = ("drifting", "power", "tails", "congested")
UPSETS = ("step", "slew", "smear", "stall", "misses", "preempted", "pause", "migration", "reset",
          "jump", "stuck", "bad_reading", "bad_burst")  # fmt: skip


class Dice(np.random.RandomState):
    def __init__(self, seed: int, part: str) -> None:
        super().__init__([seed, zlib.crc32(part.encode())])

    def spread(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self.uniform())

    def signed(self, low: float, high: float) -> float:
        return self.spread(low, high) * self.pick(-1.0, 1.0)

    def pick(self, *options: Any) -> Any:
        return options[self.randint(len(options))]


@dataclass(frozen=True)
class Host:
    seed: int
    seconds: int
    khz: int
    bits: int
    rate_hz: int
    bracket_ns: int
    servo_hz: int  # of ptp4l on the counter; 0 is a bare oscillator
    servo_noise_ns: int
    steering: str  # of the system clock
    steering_noise_ns: int
    poll_s: int
    bus: str  # these two are lists, with commas
    upsets: str

    @classmethod
    def draw(cls, seed: int) -> "Host":
        dice = Dice(seed, "host")
        rate_hz = dice.pick(1, 2, 4, 8, 16, 16, 16, 16, 16, 16, 32, 64, 128)
        servo_hz = dice.pick(0, 0, 0, 0, 0, 0, 1, 1, 8, 16, 128)
        khz = 10**6 if servo_hz else round(dice.spread(1e4, 3e6))
        bits = 64 if servo_hz else dice.pick(32, 36, 41, 48, 48, 64)
        while 2**bits / khz / 1e3 < max(2, 16 / rate_hz):  # the daemon refuses a faster wrap
            bits += 1
        steering = dice.pick(*STEERINGS)
        noise_ns = dice.spread(10, 2e3) if steering == "phc2sys" else dice.spread(1e4, 2e6)
        return cls(
            seed, dice.randint(30, 121 if rate_hz <= 16 else 41), khz, bits, rate_hz,
            round(dice.spread(30, 1e5)), servo_hz, round(dice.spread(5, 3e3)),
            steering, round(noise_ns), dice.pick(2, 16, 32, 64, 64),
            ",".join(name for name in BUSES if dice.uniform() < 0.3),
            ",".join(name for name in UPSETS if dice.uniform() < 0.17),
        )  # fmt: skip


def pi_servo(dice: Dice, end: float, hz: int, noise_ns: float, error_ns: float) -> Changes:
    """linuxptp's, with its gains for hardware stamps."""
    kp, ki = min(0.7 * hz**0.3, 0.7 * hz), min(0.3 * hz**-0.4, 0.3 * hz)
    changes, when, integral, ppb = [], dice.uniform(0, S), 0.0, 0.0
    while when < end:
        seen_ns = error_ns + dice.normal(0, noise_ns)
        integral += ki * seen_ns
        old, ppb = ppb, -(kp * seen_ns + integral)
        changes.append((when, (ppb - old) / S))
        wait_s = dice.uniform(1, 1.01) / hz
        when, error_ns = when + wait_s * S, error_ns + ppb * wait_s
    return changes


def chrony(dice: Dice, end: float, poll_s: int, noise_ns: float, starting: bool) -> Changes:
    """A regression over 16 samples, corrected as in reference.c and sys_generic.c."""
    when = dice.uniform(2, 10) * S if starting else -dice.uniform(20, 21) * poll_s * S
    true_ns = dice.signed(1e5, 1e9) if starting else 0.0
    changes: Changes = []
    samples: Changes = []
    made_ns = rate = 0.0
    while when < end:
        samples = [*samples[-15:], (when, true_ns + dice.normal(0, noise_ns))]
        wait = (2 if starting and len(samples) < 4 else poll_s) * S * dice.uniform(1, 1.02)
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


def kernel_pll(dice: Dice, end: float, poll_s: int, noise_ns: float) -> Changes:
    """timesyncd's use of it: each second the kernel slews a fixed share of the offset left."""
    poll_s = max(poll_s, 32)
    changes, error_ns, left_ns, frequency, ppb, phase = [], 0.0, 0.0, 0.0, 0.0, dice.uniform()
    for second in range(-8 * poll_s - dice.randint(poll_s), int(end / S)):
        if second % poll_s == int(phase * poll_s):
            left_ns = dice.normal(0, noise_ns) - error_ns
            frequency += left_ns / poll_s
        chunk_ns = left_ns * 4 / poll_s
        old, ppb = ppb, frequency + chunk_ns
        changes.append(((second + phase) * S, (ppb - old) / S))
        error_ns, left_ns = error_ns + ppb, left_ns - chunk_ns
    return changes


class Line:
    """A clock that runs at RAW's rate, but for these changes."""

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
    def __init__(self, host: Host) -> None:
        self.host, self.end = host, host.seconds * S
        self.interval, self.mask = S / host.rate_hz, np.uint64(2**host.bits - 1)
        self.wrap = 2**host.bits / host.khz * 1e6
        self.settling = max(S, 2.5 * self.interval)  # slow sampling needs the interval after, too
        dice = Dice(host.seed, "oscillator")
        self.tick = dice.pick(1, 1, 4, 8) if host.servo_hz else 1
        self._first = 1_800_000_037 * 10**9 if host.servo_hz else round(dice.spread(1e9, 1e15))
        grid = np.arange(0, self.end, S / 10)
        warming = dice.signed(1, 100) * np.sin(grid / S / dice.uniform(5, 60)) / 10
        wander = (dice.normal(0, dice.spread(0.1, 1), grid.size) + warming) / S
        self._counter = [(0.0, dice.uniform(-50, 50) * PPM), *zip(grid, wander, strict=True)]
        self._system = [(0.0, dice.uniform(-50, 50) * PPM), *self._steering()]
        if host.servo_hz:
            dice = Dice(host.seed, "servo")
            error_ns = dice.pick(0, 0, dice.signed(1e3, 1e5))
            self._counter += pi_servo(dice, self.end, host.servo_hz, host.servo_noise_ns, error_ns)
        self.steps: Changes = []  # of the system clock
        self.jumps: Changes = []  # of the counter, in its nanoseconds; minus infinity is a reset
        self.stalls: Changes = []  # these two are (from, to)
        self.stuck: Changes = []
        self.moments: list[float] = []  # where to look more closely
        for name in host.upsets.split(","):
            dice = Dice(host.seed, name)
            for _ in range(dice.pick(1, 1, 2, 3)):
                self._upset(name, dice, dice.uniform(3 * S, self.end - 5 * S))
        self.counter, self.system = Line(self._counter), Line(self._system)
        self._sample()

    def _steering(self) -> Changes:
        host, dice = self.host, Dice(self.host.seed, "steering")
        if host.steering == "phc2sys":
            return pi_servo(dice, self.end, dice.pick(1, 1, 16), host.steering_noise_ns, 0)
        if host.steering == "kernel_pll":
            return kernel_pll(dice, self.end, host.poll_s, host.steering_noise_ns)
        if host.steering == "none":
            return []
        return chrony(dice, self.end, host.poll_s, host.steering_noise_ns, "_" in host.steering)

    def _upset(self, name: str, dice: Dice, when: float) -> None:
        until = when + dice.spread(0.05, 15) * S
        if name == "step":
            self.steps.append((when, round(dice.signed(1e3, 1e11))))
        elif name == "slew":
            rate = dice.signed(10, 83_333) * PPM
            self._system += [(when, rate), (until, -rate)]
        elif name == "smear":
            self._system.append((when, dice.pick(-1, 1) / 86_400))
        elif name == "stall":
            self.stalls.append((when, until))
        elif name == "pause":  # RAW stands still while the NIC runs on; NTP mends it later
            self.jumps.append((when, until - when))
            self.steps.append((when + dice.spread(1e6, 5e9), round(until - when)))
        elif name == "migration":  # another NIC, at another rate
            self.stalls.append((when, when + dice.spread(0.02, 2) * S))
            self.jumps.append((when, dice.signed(1e3, 1e14)))
            self._counter.append((when, dice.signed(1, 100) * PPM))
        elif name in ("reset", "jump"):
            self.jumps.append((when, -np.inf if name == "reset" else dice.signed(100, 4e10)))
        elif name == "stuck":
            self.stuck.append((when, until))
            self.jumps += [(when, 0), (until, dice.pick(0, when - until))]
        else:
            return
        self.moments += [when, until]

    def stepped(self, t: Floats) -> Any:
        return sum(((t >= when) * int(size) for when, size in self.steps), np.zeros(t.shape, int))

    def realtime(self, t: Floats) -> Any:
        return REALTIME_ORIGIN + np.floor(self.system(t)).astype(int) + self.stepped(t)

    def stamp(self, t: Floats) -> Any:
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
        dice, upsets = Dice(self.host.seed, "sampler"), self.host.upsets.split(",")
        starts = np.arange(S / 100, self.end, self.interval)
        starts += np.minimum(dice.spread(2e4, 1e6) * dice.pareto(2, starts.size), self.interval / 4)
        woken = [when + dice.spread(1e5, 2e6) for when, _ in self.steps]  # by the timerfd
        if "misses" in upsets:
            starts = starts[dice.uniform(size=starts.size) > dice.spread(0.01, 0.3)]
        starts = np.sort(np.concatenate((starts, woken)))
        return starts[~within(self.stalls, starts)]

    def _legs(self, starts: Floats) -> Floats:
        """The time to the counter and back, by leg, burst and reading."""
        host, dice, shape = self.host, Dice(self.host.seed, "bus"), (2, starts.size, READINGS)
        share = np.full(shape[1:], dice.uniform(0.02, 0.98))
        extra = dice.gamma(2, dice.spread(0.002, 0.1), shape)
        for name in host.bus.split(","):
            dice = Dice(host.seed, name)
            spell = np.cumsum(dice.uniform(size=starts.size) < dice.spread(0.1, 8) / host.rate_hz)
            if name == "drifting":
                share[:] = dice.uniform(0.02, 0.98, spell[-1] + 1)[spell, None]
            elif name == "power":  # a slower link for spells, and a wake-up on the first read
                extra += dice.choice([0, dice.spread(0.2, 3)], (2, spell[-1] + 1))[:, spell, None]
                extra[0, :, 0] += dice.spread(1e3, 6e4) / host.bracket_ns
            elif name == "tails":
                extra += (dice.uniform(size=shape) < 0.2) * np.minimum(dice.pareto(1.2, shape), 30)
            elif name == "congested":
                extra[dice.pick(0, 1)] += spell[:, None] % 2 * dice.uniform(1, 6, shape[1:])
        return np.asarray((np.stack((share, 1 - share)) + extra) * host.bracket_ns)

    def _sample(self) -> None:
        """As the sampler does it: all the readings, then the system clocks."""
        host, dice, starts = self.host, Dice(self.host.seed, "pairs"), self._starts()
        out, back = self._legs(starts)
        self.pair_ns = pair_ns = dice.pick(20, 30, 60, 60, 700)
        after = starts[:, None] + np.cumsum(out + back + dice.spread(30, 2e3), axis=1)
        delay = dice.uniform(2e3, 3e4, starts.size)
        if "preempted" in host.upsets:
            dice = Dice(host.seed, "preempted")
            delay += (dice.uniform(size=starts.size) < 0.03) * dice.uniform(1e5, 2e7, starts.size)
        paired = (after[:, -1] + delay)[:, None] + 6 * pair_ns * np.arange(READINGS)
        noise = (dice.uniform(-0.4, 0.4) + dice.uniform(-0.4, 0.4, paired.shape)) * pair_ns
        values, good = self.stamp(after - back), ~within(self.stuck, after).any(axis=1)
        for name in (name for name in host.upsets.split(",") if name.startswith("bad_")):
            dice = Dice(host.seed, name)
            for i in range(dice.randint(8, 24), starts.size, dice.randint(16, 200)):
                # A flipped high bit, or all ones. Nothing could see an error within a bracket.
                least = int(max(2e6, (after[i, -1] - starts[i]) * 2) * host.khz / 1e6).bit_length()
                flip = np.uint64(1 << dice.randint(least, host.bits))
                which = dice.randint(READINGS) if name == "bad_reading" else slice(None)
                values[i, which] = dice.pick(values[i, which] ^ flip, self.mask)
                good[i] &= name == "bad_reading"
        kept = starts > np.maximum.accumulate(np.concatenate(([0], paired[:-1, -1] + 1e5)))
        raws = np.floor([after - back - out, after, paired + noise]).astype(int) + RAW_ORIGIN
        number, realtime = np.indices(after.shape)[0], self.realtime(paired)
        columns = number, raws[0], values, raws[1], realtime, raws[2], self.stepped(paired)
        self.columns = [column[kept].ravel().tolist() for column in columns]
        #: Of the bursts that a model could believe.
        self.begun, self.done = starts[kept & good], raws[2][kept & good, -1] - RAW_ORIGIN
        self.half_bracket = ((out + back).min(axis=1) / 2)[kept & good]

    def swing(self, start: float, end: float) -> tuple[float, float]:
        """The greatest rise and fall of the system clock's rate against the counter's."""
        knots = np.concatenate(([start], self.system.knots, self.counter.knots))
        knots = np.sort(knots[(knots >= start) & (knots <= end)])
        rate = (1 + self.system.rate(knots)) / (1 + self.counter.rate(knots))
        rise, fall = rate - np.minimum.accumulate(rate), np.maximum.accumulate(rate) - rate
        return rise.max(), fall.max()


def within(spans: Changes, t: Floats) -> Any:
    return sum(((t >= a) & (t < b) for a, b in spans), np.zeros(t.shape, int)) > 0


def count(changes: Changes, start: float, end: float) -> int:
    return sum(start <= when <= end for when, _ in changes)

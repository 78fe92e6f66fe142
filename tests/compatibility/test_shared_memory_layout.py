"""Check that today's daemon writes shared memory at the offsets that version 1 froze.

Programs that were compiled with an earlier phcsync.h read these offsets. A field that moved in
both the writer and today's readers would pass every test that uses those readers, so the tests
here read the bytes themselves. The offsets are those of docs/shared-memory.md.
"""

import mmap
import struct
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from phcsyncd import Status
from tests.support.harness import raw_ns, settled, simulated, wait_for

# Each layout maps a field's name to its offset and its `struct` format.
HEADER = {
    "magic": (0, "8s"),
    "version": (8, "Q"),
    "segment_bytes": (16, "Q"),
    "state_offset": (24, "Q"),
    "state_bytes": (32, "Q"),
    "ring_offset": (40, "Q"),
    "capacity": (48, "Q"),
    "stamp_bits": (56, "Q"),
    "sequence": (64, "Q"),
    "retired": (72, "Q"),
    "wrap_bits": (80, "Q"),
    "is_phc": (88, "Q"),
    "hint_offset": (96, "Q"),
    "hint_count": (104, "Q"),
    "hint_shift": (112, "Q"),
    "boot_id": (128, "64s"),
    "identity": (192, "192s"),
    "may_lack_carry": (384, "Q"),
}
STATE = {
    "newest_ns": (0, "q"),
    "holdover_ns": (8, "Q"),
    "unique_span": (16, "Q"),
    "growth": (24, "Q"),
    "live_span": (80, "Q"),
    "reach": (88, "Q"),
    "drift_limit": (96, "Q"),
    "ready": (104, "Q"),
    "count": (112, "Q"),
    "run_count": (120, "Q"),
    "provisional_count": (128, "Q"),
    "newest_stamp": (136, "Q"),
    "newest_raw_ns": (144, "Q"),
    "system_ns": (152, "q"),
    "system_rate": (160, "q"),
}
LIVE_OFFSET, RUNS_OFFSET, PROVISIONAL_OFFSET = 32, 192, 6336
RUN = {"first": (0, "Q"), "span": (8, "Q"), "begin": (16, "Q"), "end": (24, "Q")}
SEGMENT = {
    "first": (0, "Q"),
    "time_ns": (8, "q"),
    "rate": (16, "Q"),
    "bound_ns": (24, "q"),
    "span": (32, "I"),
    "epoch": (36, "I"),
    "status": (40, "B"),
    "drift_ppb": (44, "i"),
}
UTC_HEADER = {
    "magic": (0, "8s"),
    "version": (8, "Q"),
    "state_offset": (16, "Q"),
    "state_bytes": (24, "Q"),
    "sequence": (64, "Q"),
    "retired": (72, "Q"),
    "boot_id": (128, "64s"),
}
UTC_STATE = {
    "raw_ns": (0, "q"),
    "realtime_ns": (8, "q"),
    "bound_ns": (16, "q"),
    "rate": (24, "q"),
    "growth": (32, "Q"),
    "overdue_growth": (40, "Q"),
    "row_count": (48, "Q"),
    "state": (80, "q"),
    "stratum": (88, "q"),
    "delay_ns": (112, "q"),
    "source": (144, "16s"),
    "reference": (160, "64s"),
    "first_row_since_ns": (1280, "q"),
}
#: A rate of one, as rates have 48 fraction bits.
RATE_ONE = 2**48
#: The tolerance for a time that should be recent. It is wide, for a busy machine.
MINUTE_NS = 60 * 10**9


def unpack(layout, data, start=0):
    fields = {}
    for name, (offset, code) in layout.items():
        [value] = struct.unpack_from(f"<{code}", data, start + offset)
        fields[name] = value.rstrip(b"\0").decode() if isinstance(value, bytes) else value
    return SimpleNamespace(**fields)


def snapshot(path, header_layout):
    """Return a consistent copy of a file, its header, and the offset of its current state."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
        while True:
            header, data = unpack(header_layout, memory), memory[:]
            if unpack(header_layout, memory) == header:
                return data, header, header.state_offset + header.sequence % 2 * header.state_bytes


def this_boot():
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def test_a_timeline_has_each_field_at_its_offset(full_daemon):
    with full_daemon.open() as clock:
        answer = settled(clock, truth := simulated())
    stamp = truth.stamp
    data, header, start = snapshot(full_daemon.runtime_dir / "clocks/v1/sim", HEADER)
    assert (header.magic, header.version, header.segment_bytes) == ("PHCSYNC", 1, 48)
    assert (header.capacity, header.stamp_bits, header.wrap_bits) == (65536, 48, 48)
    assert (header.retired, header.is_phc, header.may_lack_carry) == (0, 0, 0)
    assert (header.boot_id, header.identity) == (this_boot(), "simulated/156250/25000/48")
    assert header.hint_shift < 64 < header.hint_count
    assert header.hint_offset + 2 * header.hint_count <= len(data)

    state, live = unpack(STATE, data, start), unpack(SEGMENT, data, start + LIVE_OFFSET)
    assert (state.ready, state.run_count) == (1, 1)
    assert (state.holdover_ns, state.drift_limit) == (10**10, 200)
    assert state.newest_ns == pytest.approx(time.time_ns(), abs=MINUTE_NS)
    assert state.system_ns == pytest.approx(state.newest_ns, abs=10**8)
    assert state.system_rate == pytest.approx(RATE_ONE, rel=0.1)
    assert state.newest_raw_ns == pytest.approx(raw_ns(), abs=MINUTE_NS)
    counts = state.newest_raw_ns * 156_250 * (10**9 + 25_000) // 10**15 % 2**48
    assert state.newest_stamp == pytest.approx(counts, abs=10**6)
    assert 0 < state.unique_span <= state.live_span < state.reach
    assert 0 < state.growth < live.rate == pytest.approx(6.4 * RATE_ONE, rel=0.1)

    # The ring, the provisional segments and the live line follow one another with no gap.
    run = unpack(RUN, data, start + RUNS_OFFSET)
    assert (run.begin, run.end) == (0, state.count)
    offsets = [header.ring_offset + 48 * number for number in range(run.end)]
    offsets += [start + PROVISIONAL_OFFSET + 48 * i for i in range(state.provisional_count)]
    segments = [unpack(SEGMENT, data, offset) for offset in offsets]
    ends = [segment.first + segment.span for segment in segments]
    assert [run.first, *ends] == [segment.first for segment in (*segments, live)]
    assert run.first + run.span == live.first + state.reach

    [found] = [segment for segment in segments if 0 <= stamp - segment.first < segment.span]
    assert found.time_ns + ((stamp - found.first) * found.rate >> 48) == answer.time_ns
    assert (found.bound_ns, found.epoch) == (answer.bound_ns, answer.epoch)
    assert found.status == Status.SETTLED
    assert found.drift_ppb == pytest.approx(25_000, abs=10_000)


def test_the_utc_file_has_each_field_at_its_offset(full_daemon):
    def snapshot_with_a_row():
        data, header, start = snapshot(full_daemon.runtime_dir / "utc/v1", UTC_HEADER)
        state = unpack(UTC_STATE, data, start)
        return state.row_count and (header, state)

    header, state = wait_for(snapshot_with_a_row, "the first row of the table")
    assert (header.magic, header.version, header.retired) == ("PHCSUTC", 1, 0)
    assert header.boot_id == this_boot()
    assert state.raw_ns == pytest.approx(raw_ns(), abs=MINUTE_NS)
    assert state.realtime_ns == pytest.approx(time.time_ns(), abs=MINUTE_NS)
    assert state.rate == pytest.approx(RATE_ONE, rel=0.1)
    assert 0 < state.growth <= state.overdue_growth < RATE_ONE
    assert (state.state, state.stratum) == (1, 2)
    assert (state.source, state.reference) == ("chrony", "192.0.2.1")
    assert state.bound_ns > state.delay_ns == 10_000
    assert 0 < state.row_count <= 16384
    assert 0 < state.first_row_since_ns <= state.realtime_ns

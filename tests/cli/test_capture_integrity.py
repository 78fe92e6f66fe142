"""Nothing in a capture is lost or changed in silence: it comes out, or `convert` says why not."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import phcsyncd
from tests.support.captures import (
    PAYLOAD,
    TAI,
    UNCOPYABLE,
    Pcapng,
    blocks_of,
    capture_with_directions,
    pcap,
    tshark,
    without_conversion_marks,
)
from tests.support.converting import CONVERT, convert, convert_in_process, piped
from tests.support.harness import cli, need, run
from tests.support.histories import FIRST, NIC, PHC, T0, S, seconds, time_of, write

SECOND_NS = T0 // S * S + 2 * S
ERF = 197
ON_PHC = {"clock": "nic.phc", "all_hardware": True}
PHC_OPTIONS = "--clock", "nic.phc", "--all-hardware"
IN_NANOSECONDS = (9, b"\x09")


@pytest.fixture
def convert_file(tmp_path):
    """Return a function that converts bytes, through files, to an output with a given suffix."""

    def through_files(data, suffix, *options, status=0):
        source, out = tmp_path / "in", tmp_path / f"out{suffix}"
        source.write_bytes(data)
        convert_in_process(*options, "--input", source, "--output", out, status=status)
        return out.read_bytes()

    return through_files


def patched(data, at, layout, *values):
    """Return a copy of the bytes with values packed at an offset."""
    copy = bytearray(data)
    struct.pack_into(layout, copy, at, *values)
    return bytes(copy)


def labelled_microseconds(stamps, order="<"):
    """Return a pcap of nanosecond stamps that has the magic number for microseconds."""
    return patched(pcap(stamps, order), 0, order + "I", 0xA1B2C3D4)


# Fractions that do not fit the unit


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("suffix", [".pcap", ".pcapng"])
def test_nanoseconds_under_a_microsecond_header_are_refused_with_a_fix_that_works(
    tmp_path, convert_file, order, suffix
):
    times_ns = [SECOND_NS + 5, SECOND_NS + 10**6]
    data = labelled_microseconds([t + TAI for t in times_ns], order)
    with pytest.raises(phcsyncd.Error, match=r"declares microseconds.* reach 1000000,") as refusal:
        convert_file(data, suffix, *PHC_OPTIONS)
    assert not (tmp_path / f"out{suffix}").exists()
    magic = bytes.fromhex(str(refusal.value).rpartition(" to ")[2])
    assert tshark(convert_file(magic + data[4:], suffix, *PHC_OPTIONS)) == times_ns


@pytest.mark.parametrize("units", [10**6, S])
@pytest.mark.parametrize("options", [ON_PHC, {}], ids=["times", "ticks"])
def test_the_largest_fraction_is_accepted_and_the_next_is_refused(units, options):
    count = ((SECOND_NS + TAI) // S * units if options else FIRST) + units - 1
    time_ns = count * S // units - TAI if options else time_of(count)
    data = pcap([count], units=units)
    assert tshark(convert(data, **options)) == [time_ns]
    with pytest.raises(phcsyncd.Error, match=f"fractions of a second reach {units},"):
        convert(patched(data, 28, "<I", units), **options)


def test_no_misread_packet_reaches_a_pipe_before_the_fraction_that_shows_it(tmp_path):
    (source := tmp_path / "in.pcap").write_bytes(
        labelled_microseconds([FIRST * 1000 + i for i in [*range(30_000), 10**6]])
    )
    for path, options in ((source, {}), ("-", {"input": source.read_bytes()})):
        done = cli(*CONVERT, "--input", path, "--near", T0, text=False, status=1, **options)
        assert b"declares microseconds" in done.stderr and PAYLOAD not in done.stdout


def test_a_fraction_may_hold_a_whole_count_of_ticks_while_the_seconds_are_zero(tmp_path):
    first = 3 * S
    write(tmp_path, NIC, seconds(2, first))
    data = patched(pcap([0]), 28, "<I", first + 5)
    start = "convert", "--history", tmp_path, "--clock", "nic", "--input", "-"
    assert tshark(cli(*start, input=data, text=False).stdout) == [T0 + 20]
    halves_of_a_64_bit_count = data + pcap([5] * 20_000 + [S + 5])[24:]
    for refused, options in ((halves_of_a_64_bit_count, ()), (data, ("--stamps", "time"))):
        done = cli(*start, *options, input=refused, text=False, status=1)
        assert b"declares nanoseconds" in done.stderr


def test_microseconds_that_are_labelled_as_nanoseconds_are_refused():
    second_ns = (T0 // S + 40) * S
    options = "--clock", "nic.phc", "--all-hardware"
    data = pcap([second_ns + i // 3 * S + 310_007 * (i % 3) + i for i in range(9)])
    done = piped(data, *options, status=1)
    assert b"if they are microseconds, change its first four bytes to d4 c3 b2 a1" in done.stderr
    piped(pcap([second_ns + i * S + 20_011 + i for i in range(9)]), *options)  # one each second


def test_microseconds_that_were_saved_again_as_nanoseconds_widen_the_bound():
    stamps = [(T0 // 1000 + 40 * 10**6 + 7919 * i * i) * 1000 for i in range(12)]
    done = piped(pcap(stamps), "--clock", "nic.phc", "--all-hardware", "--output-format", "pcapng")
    assert b"only to 1000 ns" in done.stderr and b"1100 ns" in done.stdout


# ERF


def erf_record(stamp_ns):
    """Return an ERF record of an Ethernet frame, with its stamp rounded to the nearest."""
    fixed = (stamp_ns * 2**33 // S + 1) // 2
    return struct.pack("<Q", fixed) + struct.pack(">BBH2xH", 2, 4, 61, 43) + PAYLOAD[:45]


def erf_capture(kind, stamps_ns, erf_stamps_ns, order="<"):
    """Return a capture of ERF records. `kind` is "pcap", "microsecond pcap" or "pcapng"."""
    records = list(map(erf_record, erf_stamps_ns))
    if kind != "pcapng":
        units = S if kind == "pcap" else 10**6
        return pcap([ns * units // S for ns in stamps_ns], order, units, ERF, records)
    capture = Pcapng(order).interface(IN_NANOSECONDS, link_type=ERF)
    for stamp_ns, record in zip(stamps_ns, records, strict=True):
        capture.packet(stamp_ns, payload=record)
    return capture.data


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("kind", "suffix"),
    [("pcap", ".pcap"), ("microsecond pcap", ".pcap"), ("pcap", ".pcapng"), ("pcapng", ".pcapng")],
)
def test_both_stamps_of_an_erf_packet_are_converted(convert_file, kind, suffix, order):
    times_ns = [SECOND_NS, SECOND_NS + 1, SECOND_NS + 123_456_789, SECOND_NS + S - 1]
    stamps = [t + TAI for t in times_ns]
    got = convert_file(
        erf_capture(kind, [*stamps, 7000], [*stamps, 7000], order), suffix, *PHC_OPTIONS, status=3
    )
    assert tshark(got) == [*times_ns, 0]
    assert [int(text, 16) * S >> 32 for text in tshark(got, "erf.ts")] == [*times_ns, 0]
    assert got.count(PAYLOAD[:45]) == 5


@given(st.integers(0, S - 1))
def test_an_erf_stamp_keeps_every_nanosecond_whether_it_is_rounded_or_truncated(part_ns):
    time_ns = SECOND_NS + part_ns
    got = convert(erf_capture("microsecond pcap", [time_ns + TAI], [time_ns + TAI]), **ON_PHC)
    whole, fraction, fixed = struct.unpack_from("<II8xQ", got, 24)
    assert whole * S + fraction == fixed * S >> 32 == (fixed * S + 2**31) >> 32 == time_ns


def test_an_erf_packet_needs_only_one_stamp_and_its_ticks_are_the_records():
    assert tshark(convert(erf_capture("pcap", [0, T0 + TAI], [T0 + TAI, 0]), **ON_PHC)) == [T0, T0]
    assert tshark(convert(erf_capture("pcap", [FIRST], [5]))) == [T0]


@pytest.mark.parametrize("kind", ["pcap", "pcapng"])
def test_an_erf_packet_with_two_different_stamps_is_refused_with_a_fix_that_works(kind):
    need("editcap")
    data = erf_capture(kind, [T0 + TAI] * 2, [T0 + TAI, T0 + TAI + 1001])
    with pytest.raises(phcsyncd.Error, match=r"packet 2: its ERF header.*editcap -F pcap"):
        convert(data, **ON_PHC)
    for output_kind in ("pcap", "nsecpcap"):
        data = run("editcap", "-F", output_kind, "-", "-", input=data, text=False).stdout
    assert tshark(convert(data, **ON_PHC)) == [T0, T0 + 1001]


# Headers


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("suffix", [".pcap", ".pcapng"])
@pytest.mark.parametrize(("upper_bits", "has_fcs"), [(0x24000000, True), (0x04000000, False)])
def test_the_length_of_the_frame_check_sequence_is_kept(
    convert_file, order, suffix, upper_bits, has_fcs
):
    data = pcap([FIRST], order, link_type=upper_bits | 1)
    got = convert_file(data, suffix, "--clock", "nic")
    assert tshark(got, "eth.fcs") == tshark(data, "eth.fcs") == ["0x393a3b3c" * has_fcs]
    if suffix == ".pcapng":
        assert struct.pack(order + "HHB", 13, 1, 32 * has_fcs) in list(blocks_of(got))[1][2]


@pytest.mark.parametrize("version", [(2, 3), (2, 5), (1, 0), (543, 0)])
def test_an_unknown_version_of_pcap_is_refused(version):
    with pytest.raises(phcsyncd.Error, match="pcap of version {}.{},".format(*version)):
        convert(patched(pcap([FIRST]), 4, "<HH", *version))


def test_a_link_type_with_reserved_bits_is_refused():
    with pytest.raises(phcsyncd.Error, match="damaged at byte 20"):
        convert(pcap([FIRST], link_type=0x00010001))


@pytest.mark.parametrize("order", "<>")
def test_an_unknown_version_of_pcapng_is_refused_in_any_section(order):
    data = Pcapng(order).interface().packet(FIRST).data
    assert tshark(convert(patched(data, 12, order + "HH", 1, 2))) == [T0]
    for before, version in ((b"", (2, 0)), (data, (1, 1))):
        with pytest.raises(phcsyncd.Error, match="pcapng of version {}.{},".format(*version)):
            convert(before + patched(data, 12, order + "HH", *version))


def test_a_time_that_pcap_can_not_hold_needs_pcapng(tmp_path):
    late_ns = 2**32 * S
    write(tmp_path, NIC, seconds(1))
    write(tmp_path, PHC, seconds(1, late_ns, count_ns=1))
    out = tmp_path / "out.pcapng"
    start = "convert", "--history", tmp_path, "--clock", "nic", "--to", "phc", "--input", "-"
    assert b"after 2106" in cli(*start, input=pcap([FIRST]), text=False, status=1).stderr
    cli(*start, "--output", out, input=pcap([FIRST]), text=False)
    assert tshark(out.read_bytes()) == [late_ns]


# Joined and damaged files


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("units", [10**6, S])
@pytest.mark.parametrize("suffix", [".pcap", ".pcapng"])
def test_pcaps_that_were_joined_with_cat_become_one(convert_file, order, units, suffix):
    parts = [[FIRST], [], [FIRST + 1, FIRST + 2], []]
    data = b"".join(pcap(part, order, units) for part in parts)
    assert tshark(convert_file(data, suffix, "--clock", "nic")) == [T0, T0 + 4, T0 + 8]


@pytest.mark.parametrize("before_end", range(0, 28, 3))
def test_a_joined_header_may_lie_across_two_reads(before_end):
    length = 2**18 - before_end - 40  # the first read has 256 KiB
    first = patched(pcap([FIRST], payloads=[bytes(length)]), 32, "<II", length, length)
    got = without_conversion_marks(convert(first + pcap([FIRST + 1])))
    assert got == patched(first, 24, "<II", *divmod(T0, S)) + pcap([T0 + 4])[24:]


ONE_PCAPNG = Pcapng().interface().packet(FIRST).data


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pcap([FIRST]), pcap([FIRST], units=10**6)),
        (pcap([FIRST]), pcap([FIRST], ">")),
        (pcap([FIRST]), pcap([FIRST], link_type=113)),
        (pcap([FIRST]), patched(pcap([FIRST]), 12, "<I", 0x70686372)),
        (pcap([FIRST]), ONE_PCAPNG),
        (ONE_PCAPNG, pcap([FIRST])),
        (ONE_PCAPNG, pcap([FIRST], ">")),
        (ONE_PCAPNG[:-28], ONE_PCAPNG),
    ],
    ids=["unit", "order", "link", "converted", "pcapng", "pcap", "big pcap", "after a cut"],
)
def test_joined_captures_that_can_not_be_one_are_refused(first, second):
    with pytest.raises(phcsyncd.Error, match=r"at byte \d+.*mergecap -a"):
        convert(first + second)


def test_a_corrupt_length_is_not_taken_for_the_end_of_the_file():
    pcapng = Pcapng().interface().packet(FIRST).packet(FIRST).data
    for data, at in ((pcap([FIRST] * 2), 32), (pcapng, 52)):
        with pytest.raises(phcsyncd.Error, match="damaged at byte"):
            convert(patched(data, at, "<I", 2**24))
    done = piped(pcap([FIRST] * 2)[:-7], "--clock", "nic", status=3)
    assert b"cut short in the packet at byte 101; 70 bytes were left out" in done.stderr


# Other blocks and interfaces


def test_a_simple_packet_block_is_copied_with_a_warning():
    data = Pcapng().interface().block(3, "I64s", 61, PAYLOAD).packet(FIRST).data
    done = piped(data, "--clock", "nic")
    assert tshark(done.stdout, "frame.len") == ["61", "61"] and tshark(done.stdout) == [T0]
    assert b"simple packet block" in done.stderr


@pytest.mark.parametrize("resolution", [6, 12, 0x80 | 32])
def test_an_interface_with_no_clock_is_copied_exactly(resolution):
    def capture(count):
        options = (9, bytes([resolution])), (14, struct.pack("<q", -5))
        built = Pcapng().interface(IN_NANOSECONDS).interface(*options, link_type=ERF)
        built.packet(count).packet(FIRST + 1, 1, payload=erf_record(T0))
        return built.block(5, "3I", 1, 0, 99, options=[(2, struct.pack("<II", 0, 7))]).data

    got = piped(capture(FIRST), "--clock", "0=nic").stdout
    assert without_conversion_marks(got) == capture(T0)


def test_ticks_on_a_second_interface_can_be_converted_later():
    data = Pcapng().interface().interface().packet(FIRST, 0).packet(FIRST + 1, 1).data
    once = piped(data, "--clock", "0=nic").stdout
    assert tshark(piped(once, "--clock", "1=nic").stdout) == [T0, T0 + 4]


def test_the_times_of_a_statistics_block_keep_their_meaning():
    def statistics(count):
        halves = struct.pack("<II", *divmod(count, 2**32))
        return Pcapng().block(5, "I8s", 0, halves, options=[(2, halves), (3, halves)]).data[28:]

    data = Pcapng().interface((14, struct.pack("<q", 100))).data + statistics(T0 // 1000)
    assert statistics(T0 // 1000 * 1000 + 100 * S) in convert(data, **ON_PHC)


@pytest.mark.parametrize(
    "data",
    [
        Pcapng().interface().packet(FIRST, options=[(UNCOPYABLE[0], b"PEN text")]).data,
        Pcapng().interface((UNCOPYABLE[1], b"PEN text")).packet(FIRST).data,
        Pcapng().interface().packet(FIRST).block(0x40000BAD, "8s", b"PEN text").data,
    ],
    ids=["packet", "interface", "block"],
)
def test_the_user_is_told_when_something_must_not_be_copied(data):
    done = piped(data, "--clock", "nic")
    assert b"PEN" not in done.stdout and b"forbids copying" in done.stderr


# Sent packets


@pytest.mark.parametrize("marker", ["SLL pcap", "flags"])
def test_among_sent_packets_the_one_with_no_time_gets_the_comment(convert_file, marker):
    data = capture_with_directions("ssrsr", [T0, T0 + 1, T0 + TAI + 2, T0 + 3, 77], marker)
    got = convert_file(data, ".pcapng", "--clock", "nic.phc", status=3)
    assert tshark(got) == [T0, T0 + 1, T0 + 2, T0 + 3, 0]
    said = ["no time (out_of_range); the stamp was 77" in c for c in tshark(got, "frame.comment")]
    assert said == [False] * 4 + [True]


def test_a_refusal_names_the_first_sent_packet():
    data = capture_with_directions("rrsrs", [T0 + TAI, T0 + TAI, T0, T0 + TAI, T0])
    assert (
        b"packet 3: it was sent"
        in piped(data, "--clock", "nic.phc", "--to", "tai", status=1).stderr
    )

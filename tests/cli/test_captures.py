"""Conversion of pcap and pcapng captures, checked by reading the output with tshark."""

import gzip
import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import phcsyncd
from tests.support.captures import (
    COPYABLE,
    CUSTOMISED,
    ETHERNET_DEVICE,
    LOOPBACK_DEVICE,
    PAYLOAD,
    SAMPLES,
    TAI,
    TUN_DEVICE,
    UNCOPYABLE,
    Pcapng,
    blocks_of,
    capture_with_custom_options,
    capture_with_directions,
    pcap,
    tshark,
    without_conversion_marks,
)
from tests.support.converting import convert, convert_in_process, piped
from tests.support.harness import cli, need, run
from tests.support.histories import FIRST, NIC, T0, S, seconds, time_of, write

WHOLE_SECOND_NS = T0 // S * S + 2 * S


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("units", [10**6, S])
def test_a_pcap_converts_from_phc_time_and_from_counter_ticks(order, units):
    times_ns = [WHOLE_SECOND_NS + i * 7_000_001_000 + 789 * (units == S) for i in range(5)]
    data = pcap([(t + TAI) * units // S for t in times_ns], order, units)
    got = convert(data, clock="nic.phc", all_hardware=True)
    assert tshark(got) == times_ns and got.count(PAYLOAD) == 5
    assert tshark(convert(pcap([FIRST, FIRST + 5], order, units))) == [T0, T0 + 20]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("resolution", "units"), [(None, 10**6), (3, 10**3), (9, S), (12, 10**12), (0x80 | 20, 2**20)]
)
def test_a_pcapng_converts_at_every_resolution_and_with_an_offset(order, resolution, units):
    options = [(14, struct.pack(order + "q", (WHOLE_SECOND_NS + TAI) // S))] + (
        [(9, bytes([resolution]))] if resolution else []
    )
    capture = Pcapng(order).interface(*options).packet(units // 8).packet(5 * units)
    assert tshark(convert(capture.data, clock="nic.phc", all_hardware=True)) == [
        WHOLE_SECOND_NS + S // 8,
        WHOLE_SECOND_NS + 5 * S,
    ]


def test_each_interface_uses_its_own_clock_and_other_blocks_are_kept():
    capture = (
        Pcapng().interface((2, b"eth0"), (9, b"\x09")).interface((2, b"ib0")).interface((2, b"lo"))
    )
    capture.packet(T0 + TAI, 0, [(1, b"a comment")]).block(0x7777, "12s", b"unknown kind")
    capture.packet(FIRST + 1, 1).packet(1234_000_001, 2).block(5, "3I", 2, 0, 99)
    capture.block(2, "HH4I64s", 1, 0, *divmod(FIRST + 2, 2**32), 61, 61, PAYLOAD)
    second = Pcapng(">").interface((9, b"\x09"), (2, b"eth0")).packet(T0 + TAI + 9)
    clocks = "--clock", "eth0=nic.phc", "--clock", "1=nic"
    done = piped(capture.data + second.data, *clocks, "--all-hardware")
    assert tshark(done.stdout) == [T0, T0 + 4, 1234_000_001_000, T0 + 8, T0 + 9]
    assert b"unknown kind" in done.stdout and "a comment" in tshark(done.stdout, "frame.comment")
    assert b"interface lo has no --clock" in done.stderr
    assert b"no interface eth9" in piped(capture.data, "--clock", "eth9=nic", status=1).stderr


def test_a_packet_with_no_time_is_not_passed_off_as_converted():
    capture = (
        Pcapng()
        .interface((9, b"\x09"))
        .packet(FIRST)
        .packet(77, options=[(1, b"mine")])
        .packet(FIRST + 1)
    )
    for data in (pcap([FIRST, 77, FIRST + 1]), capture.data):
        done = piped(data, "--clock", "nic", status=3)
        assert tshark(done.stdout) == [T0, 0, T0 + 4] and b"1 out_of_range" in done.stderr
    assert (
        tshark(done.stdout, "frame.comment")[1]
        == "mine,phcsyncd: no time (out_of_range); the stamp was 77"
    )


def test_a_converted_pcapng_says_so_and_is_not_converted_again(tmp_path):
    need("capinfos", "editcap")
    write(
        tmp_path, NIC, seconds(1, bound_ns=77) + seconds(1, FIRST + S // 4, T0 + S, bound_ns=4321)
    )
    capture = Pcapng(options=[(1, b"mine")]).interface((2, b"ib0")).interface((2, b"ib1"))
    capture.packet(FIRST).packet(FIRST + S // 4).packet(FIRST + 1).packet(FIRST, 1)
    source, out, edited = (tmp_path / f"{name}.pcapng" for name in "abc")
    source.write_bytes(capture.data)
    start = ["convert", "--history", tmp_path, "--input"]
    cli(*start, source, "--clock", "ib0=nic", "--output", out)
    remark = f"Converted by phcsyncd {phcsyncd.__version__} from the clock nic for interface ib0"
    shown = run("capinfos", out).stdout
    assert f"{remark} to realtime; worst bound 4321 ns" in shown and b"mine" in out.read_bytes()
    piped = cli(*start, source, "--clock", "ib0=nic", text=False).stdout
    assert b"worst bound 4321 ns" in list(blocks_of(piped))[-1][2] and tshark(piped)[0] == T0

    run("editcap", out, edited)
    for path, clock in ((out, "nic"), (edited, "ib0=nic")):
        refusal = cli(*start, path, "--clock", clock, "--output", os.devnull, status=1).stderr
        assert "ib0" in refusal and "already converted, from the clock nic" in refusal


@pytest.mark.parametrize(("resolution", "bound_ns"), [(6, 1100), (9, 100), (10, 100)])
def test_the_worst_bound_covers_what_the_capture_had_cut_off(resolution, bound_ns):
    count = (WHOLE_SECOND_NS + TAI) * 10**resolution // S
    data = Pcapng().interface((9, bytes([resolution]))).packet(count).data
    done = piped(data, "--clock", "nic.phc", "--all-hardware")
    assert b"worst bound %d ns" % bound_ns in done.stdout
    assert (b"only to 1000 ns" in done.stderr) == (resolution == 6)


@pytest.mark.parametrize("data", [Pcapng().interface().packet(FIRST + S).data, pcap([FIRST + S])])
def test_phc_time_may_be_converted_on_to_realtime_once(data):
    on_phc = piped(data, "--clock", "nic", "--to", "phc").stdout
    with pytest.raises(phcsyncd.Error, match="already converted"):
        convert(on_phc)
    got = convert(on_phc, clock="nic.phc")
    assert tshark(got) == [T0 + 4 * S]
    with pytest.raises(phcsyncd.Error, match=r"already converted.*to realtime"):
        convert(got, clock="nic.phc")


@pytest.mark.parametrize("order", "<>")
def test_a_converted_pcap_is_marked_and_is_not_converted_again(tmp_path, order):
    need("tcpdump")
    once = convert(
        pcap([WHOLE_SECOND_NS + 40 * S + TAI], order), clock="nic.phc", all_hardware=True
    )
    shown = run("tcpdump", "-ntt", "-r", "-", input=once, text=False).stdout
    assert tshark(once) == [WHOLE_SECOND_NS + 40 * S] and shown.startswith(
        b"%d.0" % (WHOLE_SECOND_NS // S + 40)
    )
    (tmp_path / "once.pcap").write_bytes(once)
    for out in (tmp_path / "twice.pcap", tmp_path / "twice.pcapng"):
        files = "--input", tmp_path / "once.pcap", "--output", out
        with pytest.raises(phcsyncd.Error, match="already converted, to realtime"):
            convert_in_process("--clock", "nic.phc", "--all-hardware", *files)
        assert not out.exists()


def test_another_programs_sigfigs_value_is_not_taken_for_the_converted_marker():
    data = pcap([FIRST])
    assert tshark(convert(data[:12] + struct.pack("<I", 9) + data[16:])) == [T0]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("suffix", [".pcapng", ".pcapng.gz", ".pcap.zst"])
def test_the_outputs_extension_makes_pcap_into_pcapng_or_compresses_it(tmp_path, order, suffix):
    times_ns = [WHOLE_SECOND_NS + 1000 * i for i in range(20_000)]
    source, out = tmp_path / "a.pcap.gz", tmp_path / f"b{suffix}"
    source.write_bytes(gzip.compress(pcap([(t + TAI) // 1000 for t in times_ns], order, 10**6), 1))
    convert_in_process("--clock", "nic.phc", "--all-hardware", "--input", source, "--output", out)
    assert ("pcapng" in run("capinfos", "-t", out).stdout.split("File type")[1]) == ("ng" in suffix)
    fields = run("tshark", "-r", out, "-T", "fields", "-e", "frame.time_epoch", "-e", "frame.len")
    assert fields.stdout.splitlines() == [f"{t // S}.{t % S:09}\t61" for t in times_ns]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kept", [COPYABLE, ()])
def test_only_what_is_marked_not_to_be_copied_is_dropped(order, kept):
    stamps = range(FIRST, FIRST + 4)
    times_ns = list(map(time_of, stamps))
    data = bytearray(
        capture_with_custom_options(
            order, stamps, kept + UNCOPYABLE, [0x40000BAD, 0xBAD, 0x40000BAD]
        )
    )
    (header_bytes,) = struct.unpack_from(order + "I", data, 4)
    struct.pack_into(order + "q", data, 16, len(data) - header_bytes)
    got = convert(bytes(data) * 2400)  # sections, and more than is read at once
    assert (
        without_conversion_marks(got)
        == capture_with_custom_options(order, times_ns, kept, [0xBAD]) * 2400
    )
    assert tshark(got) == times_ns * 2400


@pytest.mark.parametrize("order", "<>")
def test_uncopyable_options_are_dropped_from_packets_with_no_time_or_no_clock(order):
    options = [(UNCOPYABLE[1], b"PEN secret"), (1, b"mine")]
    capture = Pcapng(order).interface().interface().packet(77, 0, options).packet(5, 1, options)
    got = piped(capture.data, "--clock", "0=nic", status=3).stdout
    assert b"secret" not in got and tshark(got) == [0, 5000]
    assert [text[:13] for text in tshark(got, "frame.comment")] == ["mine,phcsyncd", "mine"]


def test_corrupt_options_cost_a_packet_neither_its_time_nor_its_other_options():
    def capture(count, *options):
        data = Pcapng().interface((9, b"\x09")).packet(count, 0, [*options, (1, b"long")]).data
        return data.replace(b"\x04\x00long", b"\xff\x00long")

    assert without_conversion_marks(
        convert(capture(FIRST, (UNCOPYABLE[0], b"PEN text")))
    ) == capture(T0)


def test_dates_are_not_taken_for_ticks():
    assert b"--clock nic.phc" in piped(pcap([T0 + TAI]), "--clock", "nic", status=1).stderr


NOW = T0 + 50 * S
DIRECTION_MARKERS = [
    "flags",
    "big-endian flags",
    "SLL pcap",
    "SLL2 pcap",
    "SLL pcapng",
    "SLL2 pcapng",
]


def as_linux_stamps(directions, step_ns=1000):
    """Return the packets' true times, and the stamps that Linux would give them.

    A sent packet ("s") gets a software stamp from the system clock, and a received packet ("r")
    gets a hardware stamp from the PHC.
    """
    times_ns = [NOW + i * step_ns for i in range(len(directions))]
    return times_ns, [
        t + TAI * (direction == "r") for t, direction in zip(times_ns, directions, strict=True)
    ]


@pytest.mark.parametrize("marker", DIRECTION_MARKERS)
def test_sent_packets_keep_their_software_stamps(marker):
    directions = "srrsrs" * 2400  # more than is read at once
    times_ns, stamps = as_linux_stamps(directions)
    got = convert(capture_with_directions(directions, stamps, marker), clock="nic.phc")
    assert without_conversion_marks(got) == capture_with_directions(directions, times_ns, marker)


@pytest.mark.slow
@pytest.mark.parametrize("marker", DIRECTION_MARKERS)
def test_tshark_agrees_on_which_packets_were_sent(marker):
    field, sent = ("frame.packet_flags_direction", 2) if "flags" in marker else ("sll.pkttype", 4)
    got = convert(capture_with_directions("sr", [NOW, NOW + TAI + 1], marker), clock="nic.phc")
    assert [int(direction, 0) == sent for direction in tshark(got, field)] == [True, False]
    assert tshark(got) == [NOW, NOW + 1]


@pytest.mark.parametrize("directions", ["srr", "rrs", "sss", "s", "rrr"])
@pytest.mark.parametrize("step_ns", [1000, 20 * S])
def test_sent_packets_keep_their_times_when_first_last_or_alone(directions, step_ns):
    times_ns, stamps = as_linux_stamps(directions, step_ns)
    assert without_conversion_marks(
        convert(capture_with_directions(directions, stamps), clock="nic.phc")
    ) == capture_with_directions(directions, times_ns)


@pytest.mark.parametrize("directions", ["srr", "rsr", "s" * 20_000 + "r"], ids=len)
def test_sent_packets_with_hardware_stamps_are_refused(directions):
    with pytest.raises(phcsyncd.Error, match=r"one clock stamped both.*--all-hardware"):
        convert(
            capture_with_directions(directions, as_linux_stamps("r" * len(directions))[1]),
            clock="nic.phc",
        )


def test_sent_packets_get_a_warning_and_all_hardware_converts_them():
    times_ns, stamps = as_linux_stamps("srr")
    data, clock = capture_with_directions("srr", stamps), ["--clock", "nic.phc"]
    assert b"sent packets keep their times" in piped(data, *clock).stderr
    assert b"can't be given as tai" in piped(data, *clock, "--to", "tai", status=1).stderr
    done = piped(
        capture_with_directions("srr", as_linux_stamps("rrr")[1]), *clock, "--all-hardware"
    )
    assert (
        without_conversion_marks(done.stdout) == capture_with_directions("srr", times_ns)
        and b"sent" not in done.stderr
    )


def test_among_ticks_a_sent_packet_is_kept_if_its_stamp_is_a_date():
    got = convert(capture_with_directions("srsr", [T0 - 5, FIRST, FIRST + 1, FIRST + 2]))
    assert without_conversion_marks(got) == capture_with_directions(
        "srsr", [T0 - 5, T0, T0 + 4, T0 + 8]
    )


def test_a_pause_as_long_as_the_tai_offset_is_not_taken_for_mixed_stamps():
    times_ns, stamps = as_linux_stamps("rr", TAI)
    assert without_conversion_marks(
        convert(capture_with_directions("rr", stamps), clock="nic.phc")
    ) == capture_with_directions("rr", times_ns)


@pytest.mark.parametrize("marker", DIRECTION_MARKERS[2:])
@pytest.mark.parametrize("device_type", [ETHERNET_DEVICE, LOOPBACK_DEVICE, TUN_DEVICE])
@pytest.mark.parametrize("all_hardware", [False, True])
def test_a_capture_from_the_any_device_is_refused(marker, device_type, all_hardware):
    data = capture_with_directions("rr", [NOW, NOW + 1], marker, device_type)
    with pytest.raises(phcsyncd.Error, match=r"packet 1: .*`any` device"):
        convert(data, clock="nic.phc", all_hardware=all_hardware)


def test_a_long_capture_that_is_cut_short_keeps_its_whole_packets():
    stamps = range(FIRST, FIRST + 15_000)
    capture = Pcapng().interface()
    for stamp in stamps:
        capture.packet(stamp)
    for data in (pcap(stamps), capture.data):
        done = piped(data[:-9], "--clock", "nic", status=3)
        assert (
            tshark(done.stdout) == list(map(time_of, stamps[:-1])) and b"cut short" in done.stderr
        )


@pytest.mark.parametrize("kind", ["pcap", "nsecpcap", "pcapng"])
def test_each_format_that_editcap_writes_converts(tmp_path, kind):
    need("editcap")
    (tmp_path / "in").write_bytes(pcap([WHOLE_SECOND_NS + 1000, WHOLE_SECOND_NS + 5000]))
    run("editcap", "-F", kind, "-t", 37, tmp_path / "in", tmp_path / "out")
    assert tshark(convert((tmp_path / "out").read_bytes(), clock="nic.phc", all_hardware=True)) == [
        WHOLE_SECOND_NS + 1000,
        WHOLE_SECOND_NS + 5000,
    ]


@pytest.mark.slow
@settings(max_examples=2000)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.integers(4, 300) | st.integers(4, 800), st.binary(min_size=1, max_size=4)),
        max_size=4,
    ),
    st.integers(4, 900),
    st.sampled_from(["nic", "nic.phc"]),
)
def test_any_damage_gives_output_or_a_clear_error(sample, edits, length, clock):
    data = bytearray(sample)
    for at, new in edits:
        data[at : at + len(new)] = new
    header_bytes = int.from_bytes(sample[4:8], "big") if sample is CUSTOMISED else 28
    try:
        # Only these samples say which way each packet went.
        got = convert(bytes(data[:length]), clock=clock, all_hardware=sample not in SAMPLES[1:3])
        assert got[:4] == sample[:4]
    except phcsyncd.Error:
        # A capture that is only cut short, after its header, keeps its whole packets.
        assert edits or length < header_bytes

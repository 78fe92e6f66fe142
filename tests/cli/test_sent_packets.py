"""Deciding which packets of an Ethernet capture have hardware stamps.

Linux gives sent packets software stamps, which must not be converted. Where a capture does not
record directions, `convert` goes by source addresses and by the file's modification time.
"""

import os
import struct
import sys
import time

import pytest

import phcsyncd
from phcsyncd.cli.convert import command
from tests.support.captures import TAI, Pcapng, pcap, tshark, without_conversion_marks
from tests.support.harness import cli, need, needs_root, run, settled, wait_for
from tests.support.histories import PHC, T0, S, export_of, seconds, write

MS = 10**6
OURS, SECOND, PEER, GUEST = (f"02:00:00:00:00:0{digit}" for digit in "abcd")
BROADCAST = "ff:ff:ff:ff:ff:ff"
NOW = T0 + 50 * S
SENT, RECEIVED = (OURS, PEER, True), (PEER, OURS, False)


def frame(source, destination):
    """Return an Ethernet frame between two MAC addresses."""
    return bytes.fromhex((destination + source).replace(":", "")).ljust(61, b"\x88")


def capture(packets, offset_ns=TAI, name=None, order="<", step_ns=1000, start_ns=NOW):
    """Return a capture of `packets`, each of which is (source, destination, is_sent).

    Received packets are stamped by a PHC that is `offset_ns` ahead of the system clock. The capture
    is a pcapng if its interface is given a `name`, and otherwise a pcap.
    """
    stamps = [start_ns + i * step_ns + offset_ns * (not p[2]) for i, p in enumerate(packets)]
    frames = [frame(*packet[:2]) for packet in packets]
    if name is None:
        return pcap(stamps, order, payloads=frames)
    built = Pcapng(order).interface((2, name), (9, b"\x09"))
    for stamp, payload in zip(stamps, frames, strict=True):
        built.packet(stamp, payload=payload)
    return built.data


def record(folder, addresses=f"eth0={OURS}", offset_ns=TAI, start_ns=T0, count=100):
    """Write the history of a PHC whose ports have the given addresses."""
    segments = seconds(count, start_ns + offset_ns, start_ns, count_ns=1, tai_offset_s=37)
    write(folder, PHC._replace(addresses=addresses), segments)


@pytest.fixture
def convert(tmp_path):
    """Return a function that converts a capture in this process, and strips the added remarks."""

    def in_process(data, *options, clock="nic.phc", written_ns=None, history=tmp_path):
        source, out = tmp_path / "in.cap", tmp_path / "out.cap"
        source.write_bytes(data)
        if written_ns:
            os.utime(source, ns=(written_ns, written_ns))
        words = "--history", history, "--clock", clock, "--input", source, "--output", out
        with pytest.raises(SystemExit) as end:
            command.main([*map(str, words), *options], standalone_mode=False)
        assert end.value.code == 0
        return without_conversion_marks(out.read_bytes())

    return in_process


@pytest.mark.parametrize(("name", "order"), [(None, "<"), (None, ">"), (b"eth0", ">")])
@pytest.mark.parametrize("offset_ns", [TAI, 5 * MS, -3 * S, -T0 + S])
def test_a_packet_from_the_ports_address_keeps_its_time(tmp_path, convert, name, order, offset_ns):
    record(tmp_path, offset_ns=offset_ns)
    mirrored, multicast = (PEER, GUEST, False), (PEER, BROADCAST, False)
    packets = [SENT, RECEIVED, mirrored, (OURS, BROADCAST, True), multicast] * 3000
    assert convert(capture(packets, offset_ns, name, order)) == capture(packets, 0, name, order)


def test_an_export_carries_the_ports_addresses(tmp_path, convert):
    record(tmp_path / "state")
    (export := tmp_path / "host.phch").write_bytes(export_of(tmp_path / "state"))
    assert convert(capture([RECEIVED, SENT]), history=export) == capture([RECEIVED, SENT], 0)


def test_with_no_recorded_address_a_capture_needs_all_hardware(tmp_path, convert):
    record(tmp_path, "")
    record(tmp_path, start_ns=T0 + 1000 * S)  # an address that was recorded only later
    with pytest.raises(phcsyncd.Error, match=r"packet 1: .*not recorded.*--all-hardware"):
        convert(capture([RECEIVED]))
    assert convert(capture([RECEIVED]), "--all-hardware") == capture([RECEIVED], 0)


def test_a_packet_with_no_ethernet_source_is_refused(tmp_path, convert):
    record(tmp_path)
    cut_short = capture([RECEIVED]) + struct.pack("<4I11x", *divmod(NOW + TAI, S), 11, 61)
    for data in (cut_short, pcap([NOW + TAI], link_type=101)):
        with pytest.raises(phcsyncd.Error, match="no Ethernet source"):
            convert(data)


def test_a_direction_flag_takes_precedence_over_the_source_address(tmp_path, convert):
    def looped_back(stamp):
        built = Pcapng().interface((9, b"\x09")).packet(NOW, payload=frame(OURS, OURS))
        return built.packet(stamp, 0, [(2, struct.pack("<I", 1))], frame(OURS, OURS)).data

    record(tmp_path)
    assert convert(looped_back(NOW + TAI + 9)) == looped_back(NOW + 9)


def test_an_address_counts_only_while_it_was_the_ports(tmp_path, convert):
    record(tmp_path)
    record(tmp_path, f"eth0={SECOND}", start_ns=T0 + 100 * S, count=200)
    packets = [SENT, RECEIVED, (SECOND, PEER, True), (OURS, SECOND, False)]
    assert convert(capture(packets, step_ns=40 * S)) == capture(packets, 0, step_ns=40 * S)


def test_an_unknown_source_address_on_a_bridge_port_is_refused(tmp_path, convert):
    record(tmp_path, f"eth0={OURS},*")
    assert convert(capture([RECEIVED, SENT])) == capture([RECEIVED, SENT], 0)
    with pytest.raises(phcsyncd.Error, match=r"packet 2: .*bridge"):
        convert(capture([RECEIVED, (GUEST, PEER, True)]))


def test_two_ports_of_one_clock_are_told_apart(tmp_path, convert):
    record(tmp_path, f"eth0={OURS} eth1={SECOND}")
    assert convert(capture([SENT, RECEIVED])) == capture([SENT, RECEIVED], 0)
    for packets in ([(SECOND, OURS, False), (OURS, SECOND, True)], [(SECOND, BROADCAST, False)]):
        with pytest.raises(phcsyncd.Error, match=r"several ports \(eth0, eth1\).*PORT=nic.phc"):
            convert(capture(packets))
        assert convert(capture(packets), clock="eth0=nic.phc") == capture(packets, 0)
        assert convert(capture(packets, name=b"eth0")) == capture(packets, 0, b"eth0")


@pytest.mark.parametrize("options", [[], ["--all-hardware"], ["--to", "tai"]])
@pytest.mark.parametrize(
    ("offset_ns", "delay_ns"),
    [(TAI, -3 * MS), (TAI, S), (5 * S, S), (900 * MS, 10 * MS), (-TAI, S), (-100 * MS, MS)],
)
def test_software_stamps_that_end_at_the_last_write_are_refused(
    tmp_path, convert, options, offset_ns, delay_ns
):
    record(tmp_path, offset_ns=offset_ns)
    with pytest.raises(phcsyncd.Error, match="end when it was last written"):
        convert(capture([RECEIVED], 0), *options, written_ns=NOW + delay_ns)


@pytest.mark.parametrize("offset_ms", [0, 1, 5, 100, 900, 1500, 2000, 37_000, -5, -900, -37_000])
def test_hardware_stamps_that_were_just_written_are_accepted(tmp_path, convert, offset_ms):
    record(tmp_path, offset_ns=offset_ms * MS)
    data = capture([RECEIVED], offset_ms * MS)
    for written_ns in (NOW - 4 * MS, NOW + 5 * MS, NOW + 100 * MS, NOW + 600 * MS, NOW // S * S):
        assert convert(data, written_ns=written_ns) == capture([RECEIVED], 0)
    assert convert(data, "--to", "tai", written_ns=NOW) == capture([RECEIVED])


def test_no_refused_time_goes_down_a_pipe(tmp_path):
    record(tmp_path)
    (source := tmp_path / "in.pcap").write_bytes(capture([RECEIVED] * 3, 0))
    os.utime(source, ns=(NOW + MS, NOW + MS))
    words = "--history", tmp_path, "--clock", "nic.phc", "--input", source
    assert len(cli("convert", *words, text=False, status=1).stdout) <= 24


def test_a_live_clock_gets_its_addresses_from_the_runtime_directory(host, on_host, tmp_path):
    nic = host.rdma_nic("mlx5_0", "fake0", "0000:03:00.0")
    host.write(host.sys / "class/net/fake0/address", OURS)
    daemon = on_host("history_days = 0").start("mlx5_0.phc")
    truth = nic.phc.truth()
    time_ns = settled(daemon.open("mlx5_0.phc"), truth).time_ns
    (published := daemon.runtime_dir / "addresses.json").unlink()
    wait_for(published.exists, "the file to be put back")
    frames = [frame(OURS, PEER), frame(PEER, OURS)]
    data = pcap([time_ns - 1000, truth.stamp], payloads=frames)
    words = "--runtime-dir", daemon.runtime_dir, "--clock", "mlx5_0.phc", "--input", "-"
    assert tshark(cli("convert", *words, input=data, text=False).stdout) == [
        time_ns - 1000,
        time_ns,
    ]


#: A script for a new network namespace. It runs a capture tool, and sends two frames each way.
ON_A_VETH_PAIR = f"""
import re, socket, subprocess, sys
for line in (
    "link add eth0 address {OURS} type veth peer name peer address {PEER}",
    "link set eth0 up",
    "link set peer up",
):
    subprocess.run(["ip", *line.split()], check=True)
with subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE) as tool:
    while not re.search(b"listening on|File:", tool.stderr.readline()):
        assert tool.poll() is None
    for port, data in [("eth0", {frame(OURS, PEER)}), ("peer", {frame(PEER, OURS)})] * 2:
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
            sender.sendto(data, (port, 0))
    tool.communicate()
"""


def captured(words):
    """Run a capture command on a new veth pair, and return the capture."""
    need("ip", "unshare", words.split()[0])
    program = sys.executable, "-c", ON_A_VETH_PAIR
    options = ["-c", "4", "-w", "-", *["-f"] * ("dumpcap" in words), "ether proto 0x8888"]
    return run(
        "unshare", "--net", *program, "timeout", 20, *words.split(), *options, text=False
    ).stdout


@needs_root
@pytest.mark.parametrize(
    "words",
    [
        "tcpdump --immediate-mode -i eth0",
        "tcpdump --immediate-mode -i eth0 --time-stamp-precision nano",
        "dumpcap -i eth0",
    ],
)
def test_captures_from_tcpdump_and_dumpcap_convert(tmp_path, convert, words):
    """A veth has only software stamps, so editcap shifts the received ones as a PHC would."""
    need("editcap", "mergecap")
    data = captured(words)
    record(tmp_path, start_ns=time.time_ns() - 60 * S)
    with pytest.raises(phcsyncd.Error, match="one clock stamped both"):
        convert(data)
    parts = [tmp_path / f"{number}.part" for number in range(1, 5)]
    for number, part in enumerate(parts, 1):
        run("editcap", "-r", "-t", 37 * (number % 2 == 0), tmp_path / "in.cap", part, number)
    for kind in ("nsecpcap", "pcapng"):
        mixed = run("mergecap", "-a", "-F", kind, "-w", "-", *parts, text=False).stdout
        assert tshark(convert(mixed)) == tshark(data) != tshark(mixed)


@needs_root
@pytest.mark.parametrize("words", ["tcpdump --immediate-mode -i any", "dumpcap -i any"])
def test_real_captures_from_the_any_device_are_refused(tmp_path, convert, words):
    record(tmp_path, start_ns=time.time_ns() - 60 * S)
    with pytest.raises(phcsyncd.Error, match="`any` device"):
        convert(captured(words))

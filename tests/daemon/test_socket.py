"""The Varlink socket: its protocol, and its limits on misbehaving local clients."""

import contextlib
import json
import re
import resource
import select
import socket
from pathlib import Path

import pytest
import varlink
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import NOBODY, child, needs_root, receive, settled, simulated, wait_for

CLOCKS, SERVICE = "io.phcsyncd.Clocks", "org.varlink.service"


def message(method, **fields):
    """Return the bytes of a Varlink call."""
    return json.dumps({"method": f"{CLOCKS}.{method}", **fields}).encode() + b"\0"


def converting(count):
    """Return the bytes of a Convert call with `count` stamps."""
    return message(
        "Convert", parameters={"clock": "sim", "stamps": [str(simulated().stamp)] * count}
    )


def test_pypis_client_introspects_and_calls_every_method(daemon):
    with varlink.Client.new_with_address(f"unix:{daemon.runtime_dir}/phcsyncd.sock") as client:
        with client.open(SERVICE) as service:
            assert service.GetInfo()["interfaces"] == [SERVICE, CLOCKS]
            assert "method GetInfo" in service.GetInterfaceDescription(SERVICE)["description"]
        with client.open(CLOCKS) as clocks:
            now = clocks.Now("sim")
            [time] = clocks.Convert("sim", [hex(int(now["stamp"]))], None, None, True)["times"]
            assert time["status"] == "settled"
            assert (
                abs(int(time["time_ns"]) - int(now["time"]["time_ns"]))
                <= time["bound_ns"] + now["time"]["bound_ns"]
            )
            [found] = clocks.ToStamp("sim", [time["time_ns"]])["stamps"]
            assert (found["stamp"], found["status"]) == (now["stamp"], "settled")
            listed = clocks.List()["clocks"]
            assert [clock["name"] for clock in listed] == ["sim", "cpu"]
            with pytest.raises(varlink.VarlinkError, match="NoSuchClock"):
                clocks.Now("other")
            assert (
                len(clocks.Watch()["clocks"]) == len(next(clocks.Watch(_more=True))["clocks"]) == 2
            )
        declared = client.get_interface(CLOCKS).members["Clock"].type.fields
    assert set(daemon.call("List")["parameters"]["clocks"][0]) == set(declared)


def test_a_time_survives_a_parser_that_knows_only_doubles(daemon):
    truth = simulated()
    answer = settled(daemon.open(), truth)
    reply = daemon.call("Convert", clock="sim", stamps=[str(truth.stamp), "0"])
    times = json.loads(json.dumps(reply), parse_int=float)["parameters"]["times"]
    assert times[0]["time_ns"] == str(answer.time_ns)
    assert times[1] == {"time_ns": None, "bound_ns": None, "status": "out_of_range", "epoch": None}


@pytest.mark.parametrize(
    ("parameters", "error", "fields"),
    [
        ({"clock": "x"}, "NoSuchClock", {"clock": "x", "known": ["cpu", "sim"]}),
        ({"stamps": ["1", "1.7e18"]}, "InvalidStamp", {"index": 1}),
        ({"stamps": [12]}, "InvalidStamp", {"index": 0}),
        ({"stamps": [str(2**64)]}, "InvalidStamp", {"index": 0}),
        ({"stamps": ["1"] * 4097}, "TooManyStamps", {"limit": 4096}),
        ({"to": "phc"}, "TimescaleUnavailable", {"to": "phc"}),
        ({"near_ns": 5}, "InvalidParameter", {"parameter": "near_ns"}),
        ({"near_ns": "9" * 19}, "InvalidParameter", {"parameter": "near_ns"}),
        ({"name": "x"}, "InvalidParameter", {"parameter": "name"}),
    ],
)
def test_convert_names_the_error_for_each_bad_parameter(daemon, parameters, error, fields):
    reply = daemon.call("Convert", **{"clock": "sim", "stamps": ["1"]} | parameters)
    assert reply["error"].endswith(f".{error}") and fields.items() <= reply["parameters"].items()


@pytest.mark.parametrize(
    ("parameters", "error", "fields"),
    [
        ({"clock": "x"}, "NoSuchClock", {"clock": "x"}),
        ({"times_ns": [12]}, "InvalidParameter", {"parameter": "times_ns"}),
        ({"times_ns": ["1.7e18"]}, "InvalidParameter", {"parameter": "times_ns"}),
        ({"times_ns": [str(2**63)]}, "InvalidParameter", {"parameter": "times_ns"}),
        ({"times_ns": ["1"] * 4097}, "TooManyStamps", {"limit": 4096}),
    ],
)
def test_to_stamp_names_the_error_for_each_bad_parameter(daemon, parameters, error, fields):
    reply = daemon.call("ToStamp", **{"clock": "sim", "times_ns": ["1"]} | parameters)
    assert reply["error"].endswith(f".{error}") and fields.items() <= reply["parameters"].items()


def test_pipelined_and_split_calls_are_answered_in_order_even_after_a_half_close(daemon):
    calls = [
        message("Now", parameters={"clock": "sim"}),
        message("List", oneway=True),
        converting(3000),
        message("Nothing"),
        message("List"),
    ]
    with daemon.socket() as connection:
        data = b"".join(calls)
        for piece in (data[:5], data[5:70], data[70:]):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
        assert "stamp" in receive(connection)["parameters"]
        assert len(receive(connection)["parameters"]["times"]) == 3000
        assert receive(connection)["error"] == f"{SERVICE}.MethodNotFound"
        assert "clocks" in receive(connection)["parameters"]
        assert connection.recv(1) == b""


def replies_to(daemon, call):
    """Send a call, and return its replies.

    A second call follows it. The reply to that marks the end, and shows that the connection still
    works.
    """
    with daemon.socket() as connection:
        connection.sendall(call + message("Last"))
        replies = [receive(connection)]
        while not replies[-1]["parameters"].get("method", "").endswith("Last"):
            replies.append(receive(connection))
    return replies[:-1]


@pytest.mark.parametrize("method", ["List", "Watch"])
@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ({"upgrade": True}, "upgrade"),
        ({"upgrade": True, "more": True}, "upgrade"),
        ({"upgrade": True, "oneway": False}, "upgrade"),
        *(
            ({flag: value}, flag)
            for flag in ("more", "oneway", "upgrade")
            for value in (0, 1, "true", [])
        ),
    ],
)
def test_an_upgrade_or_a_flag_of_the_wrong_type_is_refused(daemon, method, flags, refused):
    assert replies_to(daemon, message(method, **flags)) == [
        {"error": f"{SERVICE}.InvalidParameter", "parameters": {"parameter": refused}}
    ]


@pytest.mark.parametrize(
    "flags",
    [
        {"more": False, "oneway": False, "upgrade": False},
        {"more": None, "oneway": None, "upgrade": None},
        {"more": True},
        {"org.example.vendor": {"upgrade": True}},
    ],
)
def test_false_null_and_unknown_flags_are_ignored(daemon, flags):
    [reply] = replies_to(daemon, message("List", **flags))
    assert list(reply) == ["parameters"] and "clocks" in reply["parameters"]


@pytest.mark.parametrize(
    "fields",
    [
        {"more": True},
        {"upgrade": True},
        {"more": 1},
        {"upgrade": "yes"},
        {"method": f"{CLOCKS}.Nothing"},
        {"method": 5},
        {"parameters": []},
        {"parameters": {"unknown": 1}},
        {"parameters": dict.fromkeys(map(str, range(100)))},
    ],
)
def test_a_oneway_call_gets_no_reply_whatever_is_wrong_with_it(daemon, fields):
    call = {"method": f"{CLOCKS}.Watch", "oneway": True} | fields
    assert replies_to(daemon, json.dumps(call).encode() + b"\0") == []


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["sim", "tai", "phc", "1", "0x1", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=4)
    ),
    max_leaves=8,
)
NAMES = st.sampled_from(["clock", "stamps", "to", "near_ns", "interface", "x"])
METHODS = [f"{CLOCKS}.{name}" for name in ("Convert", "Now", "List", "Watch")] + [
    f"{SERVICE}.GetInterfaceDescription"
]
CALLS = st.fixed_dictionaries(
    {"method": st.sampled_from(METHODS) | JSON, "parameters": st.dictionaries(NAMES, JSON) | JSON}
)
CONVERTS = st.dictionaries(NAMES, JSON, max_size=2).map(
    lambda changes: {
        "method": METHODS[0],
        "parameters": {"clock": "sim", "stamps": ["1"]} | changes,
    }
)


@pytest.mark.slow
@settings(max_examples=1500)
@given(
    st.binary().map(lambda b: b.replace(b"\0", b""))
    | (CALLS | CONVERTS | JSON).map(lambda v: json.dumps(v).encode())
)
def test_any_request_gets_one_reply(daemon, request_):
    with daemon.socket() as connection:
        connection.sendall(request_ + b"\0" + message("List"))
        assert "parameters" in receive(connection)
        assert "clocks" in receive(connection)["parameters"]


def test_deep_nesting_gets_an_error_and_an_oversized_message_closes_the_connection(daemon):
    with daemon.socket() as connection:
        for opener in (b"[", b'{"parameters":'):
            connection.sendall(opener * 60_000 + b"\0")
            assert receive(connection)["error"] == f"{SERVICE}.InvalidParameter"
        connection.sendall(message("List").rjust(2**20 + 1))
        assert "clocks" in receive(connection)["parameters"]
        with pytest.raises(ConnectionError):
            for _ in range(100):
                connection.sendall(b" " * 2**20)


def peak_kib(daemon):
    """Return the daemon's peak resident memory."""
    return int(
        re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]
    )


def push(connection, data):
    """Send as much of the data as the connection takes without blocking, and ignore errors."""
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        connection.send(data)


def is_closed(connection):
    """Return whether the daemon has closed the connection."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


@needs_root
@pytest.mark.slow
def test_a_thousand_misbehaving_connections_do_not_keep_out_another_user(new_daemon):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    daemon = new_daemon().start("sim")
    idle_kib, clock = peak_kib(daemon), daemon.open()
    floods = [b"x" * 200_000, converting(4096) * 3, message("List") * 5000, b'{"method']
    truths = []

    def as_another_user():
        assert len(daemon.call("List")["parameters"]["clocks"]) == 1

    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(daemon.socket()) for _ in range(1000)]
        assert receive(connections[-1])["error"] == f"{CLOCKS}.Overloaded"
        for _ in range(6):
            for i, connection in enumerate(connections):
                push(connection, floods[i % 4])
            with child(as_another_user, user=NOBODY):
                truths.append(simulated())
        wait_for(lambda: all(map(is_closed, connections)), "every stalled connection to be cut")
    metrics = daemon.metrics()
    print(
        f"the peak grew by {peak_kib(daemon) - idle_kib} KiB;",
        {k: v for k, v in metrics.items() if "socket" in k[0]},
    )
    assert all(metrics["socket_dropped_total", why] for why in ("connections", "memory", "stalled"))
    assert metrics["socket_held_bytes",] == metrics["socket_connections",] == 0
    assert peak_kib(daemon) - idle_kib < 48 * 1024  # the limit of 32 MiB, and one request's worth
    assert metrics["sampler_restarts_total", "sim"] == 0
    for truth in truths:
        assert truth.admits(settled(clock, truth))
    print("bounds meanwhile:", [settled(clock, truth).bound_ns for truth in truths])


def test_a_watcher_that_hangs_up_is_forgotten(daemon):
    with daemon.socket() as connection:
        connection.sendall(message("Watch", more=True))
        assert receive(connection)["continues"]
    wait_for(lambda: daemon.metrics()["socket_connections",] == 0)


def test_idle_and_misbehaving_connections_do_not_block_the_metrics_port(daemon):
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
            for _ in range(500)
        ]
        for i, connection in enumerate(connections):
            push(connection, [b"", b"GET /met", b"x" * 100_000, b"\r\n\r\n"][i % 4])
        assert daemon.metrics()["clock_state", "cpu", "lost"] == 0
        wait_for(lambda: all(map(is_closed, connections)), "the stalled connections to be cut")
    assert "Traceback" not in daemon.log

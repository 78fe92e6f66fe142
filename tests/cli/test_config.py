"""The config file's defaults, encodings and error messages, and `check-config`."""

import os
import re
import socket

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from phcsyncd import Error
from phcsyncd.daemon.config.load import load_config
from phcsyncd.daemon.config.schema import ClockConfig, Config, host_from
from tests.support.harness import ROOT, SIM, cli, clock_config

EXAMPLE = ROOT / "config/phcsyncd.toml"
NIC = clock_config("nic", "eth0")


@pytest.fixture
def load(tmp_path):
    """Return a function that saves text as a config file and loads it."""

    def load(text, encoding="utf-8"):
        (tmp_path / "a.toml").write_bytes(text.encode(encoding))
        return load_config(str(tmp_path / "a.toml"))

    return load


def test_the_example_shows_every_default_and_its_clocks_are_valid(load):
    shown = load(EXAMPLE.read_text())
    assert shown.model_dump() == Config().model_dump()
    assert shown.model_fields_set == set(Config.model_fields) - {"clock", "host", "forget_days"}
    assert len(load(re.sub(r"(?m)^# (\[\[|\w+ = )", r"\1", EXAMPLE.read_text())).clock) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_config_saved_with_windows_encodings_and_line_ends_loads(load, encoding):
    assert load(f"# café\n{SIM}".replace("\n", "\r\n"), encoding).clock[0].khz == 156_250


@pytest.mark.parametrize(
    "host", ["", "a/b", "a=b", "a b", "a\\tb", "a\\u00a0b", "\\u001b", "é" * 127]
)
def test_an_invalid_host_name_is_refused(load, host):
    with pytest.raises(Error, match=r"host = .*1 to 253 bytes"):
        load(f'host = "{host}"')


def test_the_host_name_comes_from_the_key_then_the_environment_then_the_machine(load, monkeypatch):
    monkeypatch.delenv("PHCSYNCD_HOST", raising=False)
    assert load("").host == socket.gethostname()
    monkeypatch.setenv("PHCSYNCD_HOST", "node17")
    assert (load("").host, load('host = "zu\u0308rich"').host) == ("node17", "zürich")
    monkeypatch.setenv("PHCSYNCD_HOST", "a/b")
    with pytest.raises(Error, match="PHCSYNCD_HOST = 'a/b'"):
        load("")


@given(st.binary(max_size=64))
@example(b"")
@example(b"my laptop/2=\xff")
def test_any_machine_name_gives_a_valid_host_name(nodename):
    assert re.fullmatch(r"[^/=\s\x00-\x1f]+", host_from(os.fsdecode(nodename)))


def test_a_single_exclude_pattern_needs_no_brackets(load):
    assert load('exclude = "enp1s0v*"').exclude == ["enp1s0v*"]


def test_history_days_0_also_turns_off_the_utc_history_unless_utc_sets_its_own(load):
    assert load("").writes_utc_history
    assert not load("history_days = 0").writes_utc_history
    assert not load("[utc]\nhistory_days = 0").writes_utc_history
    assert load("history_days = 0\n[utc]\nhistory_days = 9").writes_utc_history


def test_nothing_is_forgotten_by_default(load):
    assert load("").forget_days is None
    assert (
        load("forget_days = 7").forget_days == 7
    )  # allowed, though under the default history_days


def test_the_source_name_is_case_insensitive(load):
    assert load(SIM.replace("simulated", "Simulated")).clock[0].source == "simulated"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("holdover_second = 1", "did you mean `holdover_seconds`"),
        (SIM.replace("name", "Name"), "number 1: unknown key `Name`; did you mean `name`"),
        (SIM + "history_days = 1", "move it above"),
        ("forget_days = 0", "greater than or equal to 1"),
        ("forget_days = true", "forget_days"),
        ("history_days = 30\nforget_days = 7", "would remove days that history_days = 30"),
        ("[utc]\nforget_days = 7", r"move it above \[utc\]"),
        ("smeared = true", r"move it under \[utc\]"),
        ("[utc]\nallowance_ppm = 1", r"move it above \[utc\]"),
        ("[utc]\nextra = 1", "did you mean `extra_ns`"),
        ("[utc]\nextra_ns = -1", "greater than or equal to 0"),
        ('[[utc]]\nsource = "none"', "single brackets"),
        ('[utc]\nsource = "ntpd"', "'chrony', 'ptp4l', .*'ena'.* or 'none'"),
        ('[utc]\nsource = "ena"\naddress = "127.0.0.1:323"', '`address` is for source = "chrony"'),
        ("[utc]\nlimit = 100", 'in quotes and with its unit, such as "100us"'),
        ('[utc]\nlimit = "100"', "not a duration"),
        ('[utc]\nlimit = "0us"', "remove the key"),
        ('[utc]\naddress = "192.0.2.1:323"', "this host's chronyd"),
        ('[utc]\naddress = "/run/ptp4lro"', 'set source = "ptp4l"'),
        ('[utc]\nsource = "chrony"\ndomain = 1', "`domain` is for"),
        ('[utc]\nsource = "ptp4l"\naddress = "127.0.0.1:323"', "whole path"),
        ('[utc]\nsource = "ptp4l"\nclock = "/dev/ptp0"', "name a PHC"),
        (SIM + '[utc]\nsource = "ptp4l"\nclock = "nic0.phc"', "no .*clock.* has that name"),
        (SIM.replace("[[clock]]", "[clock]"), "double brackets"),
        (SIM.replace("simulated", "simulate"), "'simulated'"),
        (SIM.replace('"sim"', '"../x"'), "letters, digits"),
        (SIM.replace("156250", "156.25"), "khz = 156.25: it should be a valid integer"),
        (SIM.replace("48", "20"), "would wrap"),
        (SIM + "phc_offset_ns = 37e9", "phc_offset_ns = .*valid integer"),
        (SIM + f"phc_offset_ns = {-2 * 10**18}", "greater than or equal to"),
        (NIC + "phc_offset_ns = 0", "`phc_offset_ns` has no meaning"),
        (SIM.replace('"sim"', f'"{"s" * 60}"') + "phc_offset_ns = 0", "shorten `name`"),
        (clock_config("sim.phc", "eth0") + SIM + "phc_offset_ns = 0", "two .* named sim.phc"),
        (SIM.replace('"sim"', '"sim.phc"'), "leave out .phc"),
        (SIM + SIM, "two clocks are named sim"),
        ('[[clock]]\nname = "a"', "add `device`"),
        ('[[clock]]\nname = "a"\nsource = "cpu"\nbits = 40', "`bits` has no meaning"),
        (SIM + "reads_per_second = 16", "`reads_per_second` has no meaning"),
        (NIC + "reads_per_second = 0", "reads_per_second = 0: .* equal to 1"),
        (NIC + 'cross_timestamps = "no"', "cross_timestamps = .*boolean"),
        (NIC + 'exclude = ["eth1"]', "move it above"),
        ("reads_per_second = 16", r"\[\[clock\]\]"),
        ('exclude = ["eth0, eth1"]', "exclude = 'eth0, eth1': give each shell pattern its own"),
        ('exclude = "eth{0,1}"', "its own quotes"),
        (NIC + 'ptp = "ptp0"', "ptp = 'ptp0': write a whole path"),
        (clock_config("nic", "eth0 "), "device = 'eth0 ': .* no spaces"),
        pytest.param(f"exclude = {['a'] * 257}", "257 entries, and the most is 256", id="patterns"),
        pytest.param(SIM * 257, "`clock` has 257 entries", id="clocks"),
        ("allowance_ppm = nan", "finite"),
        ("holdover_seconds = 0.1", "two bursts"),
        ('metrics = "19588"', "HOST:PORT"),
        ("socket_mode = 660", "octal"),
        ("metrics = off", "not valid TOML.*line 1"),
    ],
)
def test_each_mistake_gets_a_message_with_a_hint(load, text, message):
    with pytest.raises(Error, match=message):
        load(text + "\n")


KEYS = st.sampled_from([*Config.model_fields, *ClockConfig.model_fields])
VALUES = st.sampled_from(
    ['"cpu"', "[]", "[1]", "[{}]", "{}", "true", "inf", "-1", "1e400", "9" * 5000, "2020-01-01"]
)


@given(
    st.lists(st.just("[[clock]]") | st.builds("{} = {}".format, KEYS, VALUES) | st.text(max_size=9))
)
def test_any_text_is_a_config_or_a_clear_error(load, lines):
    try:
        assert load("\n".join(lines)).settings.interval_ns > 0
    except Error as error:
        assert "".join(lines).strip(" ") and "a.toml" in str(error)


def test_a_boolean_is_shown_as_toml_spells_it(tmp_path):
    (tmp_path / "a.toml").write_text(NIC + "cross_timestamps = true")
    assert "cross_timestamps = true" in cli("check-config", tmp_path / "a.toml").stdout


def test_check_config_and_run_report_a_bad_config_in_one_line(tmp_path):
    assert "is valid" in cli("check-config", EXAMPLE).stdout
    (tmp_path / "bad.toml").write_text('"\\u001b[2J" = 1')
    for command in (["check-config"], ["run", "--config"]):
        message = cli(*command, tmp_path / "bad.toml", status=1).stderr
        assert message.count("\n") == 1 and "\x1b" not in message and "unknown key" in message
        assert "No such file" in cli(*command, tmp_path / "none.toml", status=1).stderr

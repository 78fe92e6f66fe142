"""`align` with histories: across wraps, resets, reboots and steps, and among one host's clocks."""

from dataclasses import replace

import numpy as np
import pytest

import phcsyncd
from phcsyncd import Status
from tests.support.fleets.generator import SECOND, Settings, simulate
from tests.support.fleets.judging import judge, table_of
from tests.support.fleets.recording import Nic, NicEpoch, record, stamped
from tests.support.harness import cli
from tests.support.histories import thin_history

RUN_S = 60
WHOLE_RUN = [NicEpoch(0, RUN_S + 0.5)]
#: The largest error that is accepted. The simulated paths are symmetric, since no method can
#: detect asymmetry, so all the error comes from the method itself.
CLOSE_NS = 50


def fleet_of(hosts=3, steps_ns=(), **settings):
    """Simulate a fleet whose system clocks agree to about a millisecond, until they are stepped.

    `steps_ns` holds the size of each host's step, from the first host on.
    """
    usual = {"seconds": RUN_S, "least_rate": 60, "most_rate": 100, "asymmetry_ns": 0, "silences": 0}
    fleet = simulate(Settings(hosts, **usual | settings, step_ns=0, longest_episode_s=6))
    for number, step_ns in enumerate(steps_ns):
        fleet.hosts[number] = replace(fleet.hosts[number], step_ns=step_ns)
    return fleet


def nics_of(fleet, *changes):
    """Return one NIC for each host. Each of `changes` overrides the fields of one NIC, in order."""
    nics = [Nic(host, f"h{n}/nic", WHOLE_RUN) for n, host in enumerate(fleet.hosts)]
    return [
        nic._replace(**change) for nic, change in zip(nics, [*changes, *[{}] * 9], strict=False)
    ]


def traffic_on(fleet, nics, **options):
    """Return the fleet's messages, as stamped by these NICs."""
    return [
        stamped(flow, nics[flow.sender], nics[flow.receiver], **options) for flow in fleet.flows
    ]


def aligned(folder, traffic, nics, *options):
    """Record the NICs' histories, run `align` with them, and return the scored result."""
    return judge(folder, traffic, "--sent", "wire", *record(nics, folder), *options)


def check_delays(verdict, share=0.99, rms_ns=CLOSE_NS):
    """Assert that over `share` of the messages get a delay, accurately and within its interval."""
    assert verdict.missed.empty
    assert verdict.share_timed > share and verdict.rms_ns < rms_ns


def check_times(folder, nic, reference, share=0.95, close_ns=CLOSE_NS, in_realtime=False):
    """Assert that a NIC's stamps convert to the reference's time, within their bounds.

    Over `share` of the stamps must get a time, and those must be within `close_ns` of the truth. A
    `stepped` answer only has to be within its bound.
    """
    true_ns = np.arange(0.013, RUN_S, 0.05) * SECOND
    true_ns = true_ns[nic.is_up(true_ns)]
    truth_ns = reference.read("realtime", true_ns)
    stamps = nic.host.read("realtime", true_ns) if in_realtime else nic.stamps(true_ns)
    name = nic.name.partition("/")[0] + "/realtime" if in_realtime else nic.name
    clock, errors_ns = phcsyncd.open_alignment(folder / "fleet.phca").clock(name), []
    for stamp, time_ns in zip(stamps.tolist(), truth_ns.tolist(), strict=True):
        [answer] = clock.convert_many([stamp], near_ns=time_ns)
        if answer.status.has_time:
            assert abs(answer.time_ns - time_ns) <= answer.bound_ns
            errors_ns += [answer.time_ns - time_ns] * (answer.status != Status.STEPPED)
    assert len(errors_ns) > share * len(stamps) and np.abs(errors_ns).max() < close_ns


def test_thinned_histories_are_aligned(tmp_path):
    fleet = fleet_of(steps_ns=(0, -2 * SECOND))
    nics = nics_of(fleet, {"khz": 3 * 10**6, "bits": 64}, {"khz": 10**6, "bits": 32})
    options = record(nics, tmp_path)
    for state_dir in options[1::2]:
        thin_history(state_dir, 0, 2**62)
    assert list(tmp_path.rglob("*.phct")) and not list(tmp_path.rglob("*.phch"))
    verdict = judge(tmp_path, traffic_on(fleet, nics), "--sent", "wire", *options)
    assert verdict.exit_status == 0
    check_delays(verdict)
    for nic in nics:
        check_times(tmp_path, nic, fleet.hosts[0], close_ns=1500)


WIDTHS = {
    "wide": ({"bits": 64}, {"khz": 10**6, "bits": 64, "epochs": [NicEpoch(0, 60.5, 2**62)]}),
    "one wraps": ({"khz": 10**6, "bits": 32},),
    "each wraps differently": (
        {"bits": 30},
        {"khz": 10**6, "bits": 33},
        {"khz": 250_000, "bits": 32},
    ),
    "all alike": ({"khz": 10**6, "bits": 32},) * 3,
}


@pytest.mark.parametrize("changes", WIDTHS.values(), ids=WIDTHS)
def test_counters_are_followed_across_their_wraps(tmp_path, changes):
    fleet = fleet_of()
    nics = nics_of(fleet, *changes)
    verdict = aligned(tmp_path, traffic_on(fleet, nics), nics)
    assert (verdict.exit_status, verdict.warnings) == (0, "")
    check_delays(verdict)
    for nic in nics:
        check_times(tmp_path, nic, fleet.hosts[0])
    for nic in nics[1:]:
        clock = verdict.clocks[nic.name]
        true_ns = np.array([int(clock["at_ns"]) - fleet.hosts[0].read("true", np.zeros(1))[0]])
        [offset_ns] = nic.host.read("realtime", true_ns) - fleet.hosts[0].read("realtime", true_ns)
        assert clock["least_ns"] < offset_ns < clock["most_ns"] < clock["least_ns"] + 50_000
        assert abs(clock["offset_ns"] - offset_ns) < CLOSE_NS


def test_rows_in_no_order_are_placed_by_the_other_end(tmp_path):
    fleet = fleet_of(2)
    nics = nics_of(fleet, {"khz": 10**6, "bits": 32})
    table = table_of(traffic_on(fleet, nics))
    check_delays(
        aligned(tmp_path, table.take(np.random.default_rng(1).permutation(len(table))), nics)
    )
    check_times(tmp_path, nics[1], fleet.hosts[0])


def test_a_log_that_fits_several_wraps_needs_since_and_until(tmp_path):
    fleet = fleet_of(2)
    # With one oscillator, the system clocks agree as well in any wrap.
    fleet.hosts[1] = fleet.hosts[0]
    nics = nics_of(fleet, *WIDTHS["all alike"])
    during = [(flow.sent_ns > 20 * SECOND) & (flow.sent_ns < 30 * SECOND) for flow in fleet.flows]
    traffic = [t.take(rows) for t, rows in zip(traffic_on(fleet, nics), during, strict=True)]
    histories = record(nics, tmp_path)
    verdict = judge(tmp_path, traffic, "--sent", "wire", *histories)
    assert verdict.exit_status == 3 and set(verdict.rows.delay_status) == {"ambiguous"}
    assert "--since and --until" in verdict.warnings

    since_s, until_s = fleet.hosts[0].read("realtime", np.array([19e9, 31e9])) / SECOND
    span = "--since", f"{since_s:.3f}", "--until", f"{until_s:.3f}"
    check_delays(judge(tmp_path, traffic, "--sent", "wire", *histories, *span), share=0.97)
    check_times(tmp_path, nics[1], fleet.hosts[0], share=0.14)


def test_messages_after_a_historys_end_are_not_placed_in_an_earlier_wrap(tmp_path):
    fleet = fleet_of(2)
    nics = nics_of(fleet, {}, {"khz": 10**6, "bits": 32})
    traffic = traffic_on(fleet, nics)
    verdict = aligned(tmp_path, traffic, [nics[0], nics[1]._replace(epochs=[NicEpoch(0, 45)])])
    check_delays(verdict, share=0.7)
    assert verdict.share_timed < 0.8 and "out_of_range" in verdict.warnings


RESET = {"epochs": [NicEpoch(0, 30, 5 * 10**8), NicEpoch(30, 60.5, 1)]}
REBOOT = {"epochs": [NicEpoch(0, 25, 10**9), NicEpoch(35, 60.5, 10**9, "second")]}
BREAKS = {
    "a reset": ({}, RESET),
    "a reboot": ({}, {}, REBOOT),
    "the reference's reboot": (REBOOT,),
    "epochs numbered anew": ({}, {"epochs": [life._replace(epoch=1) for life in REBOOT["epochs"]]}),
    "the reference's reset, with wraps": (RESET | {"bits": 31}, {"bits": 32}),
    "all at once": (
        REBOOT,
        {"epochs": [NicEpoch(0, 24, 10**9), NicEpoch(37, 60.5, 10**9, "second")]},
        RESET,
    ),
}


@pytest.mark.parametrize("changes", BREAKS.values(), ids=BREAKS)
def test_a_run_is_split_at_each_new_epoch(tmp_path, changes):
    fleet = fleet_of(seed=2)
    nics = nics_of(fleet, *changes)
    verdict = aligned(tmp_path, traffic_on(fleet, nics), nics)
    assert verdict.exit_status == 0
    check_delays(verdict)
    for nic in nics:
        check_times(tmp_path, nic, fleet.hosts[0], share=0.7)


STEPS = {
    "small": (0, 5 * 10**6, -(10**5)),
    "the reference's": (5 * 10**6,),
    "a leap second": (-SECOND,) * 3,
    "hours": (3600 * SECOND, -7200 * SECOND),
}


@pytest.mark.parametrize("steps_ns", STEPS.values(), ids=STEPS)
def test_a_step_of_a_system_clock_costs_no_delay(tmp_path, steps_ns):
    fleet = fleet_of(steps_ns=steps_ns, seed=3)
    nics = nics_of(fleet, {}, {"bits": 32})
    check_delays(aligned(tmp_path, traffic_on(fleet, nics), nics))
    for nic in nics:
        check_times(tmp_path, nic, fleet.hosts[0])


def rebooted_hours_behind(folder, count):
    """Align two hosts, of which one reboots with its system clock two hours behind.

    Its counter restarts at `count`. Return the NICs and the scored result.
    """
    fleet = fleet_of(2, seed=3)
    fleet.hosts[1] = replace(fleet.hosts[1], step_ns=-7200 * SECOND, step_at_ns=30 * SECOND)
    nics = nics_of(
        fleet, {}, {"epochs": [NicEpoch(0, 25, 10**9), NicEpoch(35, 60.5, count, "second")]}
    )
    return nics, aligned(folder, traffic_on(fleet, nics), nics)


def test_a_host_may_come_back_from_a_reboot_hours_behind(tmp_path):
    nics, verdict = rebooted_hours_behind(tmp_path, 10**11)
    check_delays(verdict)
    check_times(tmp_path, nics[1], nics[0].host, share=0.9)


def test_boots_that_neither_counter_nor_system_clock_tells_apart_are_not_mixed(tmp_path):
    _, verdict = rebooted_hours_behind(tmp_path, 10**9)
    assert verdict.exit_status == 3 and verdict.missed.empty
    assert "fit several wraps or boots" in verdict.warnings


def test_shuffled_messages_after_a_historys_end_are_not_placed_in_an_earlier_wrap(tmp_path):
    fleet = fleet_of(2)
    nics = nics_of(fleet, {}, {"khz": 10**6, "bits": 32})
    table = table_of(traffic_on(fleet, nics))
    shuffled = table.take(np.random.default_rng(1).permutation(len(table)))
    verdict = aligned(tmp_path, shuffled, [nics[0], nics[1]._replace(epochs=[NicEpoch(0, 45)])])
    check_delays(verdict, share=0.7)
    assert verdict.share_timed < 0.8


@pytest.mark.parametrize("steps_ns", [STEPS["small"], STEPS["a leap second"]])
def test_realtime_stamps_are_aligned_through_the_counters_in_the_histories(tmp_path, steps_ns):
    fleet = fleet_of(steps_ns=steps_ns, seed=4)
    nics = nics_of(fleet)
    traffic = traffic_on(fleet, nics, in_realtime=True)
    traffic = [t._replace(sender=t.sender[:2], receiver=t.receiver[:2]) for t in traffic]
    verdict = aligned(tmp_path, traffic, nics, "--stamps", "realtime")
    assert not verdict.report["assumed"]
    check_delays(verdict, share=0.9, rms_ns=100)
    check_times(tmp_path, nics[1], fleet.hosts[0], close_ns=200)
    check_times(tmp_path, nics[1], fleet.hosts[0], share=0.9, close_ns=200, in_realtime=True)
    [time_ns] = fleet.hosts[1].read("realtime", np.array([5e9]))
    alignment = phcsyncd.open_alignment(tmp_path / "fleet.phca")
    assert alignment.clock("h1").convert(time_ns) == alignment.clock("h1/realtime").convert(time_ns)


def second_nic(fleet, number, name, **changes):
    """Return another NIC for a host, with an oscillator of its own."""
    oscillator_error_ns = fleet_of(seed=9).hosts[number].oscillator_error_ns
    host = replace(fleet.hosts[number], oscillator_error_ns=oscillator_error_ns)
    return Nic(host, f"h{number}/{name}", WHOLE_RUN, **changes)


def test_two_clocks_of_one_host_are_linked_by_its_history(tmp_path):
    fleet = fleet_of(steps_ns=(0, -2 * SECOND), seed=5)
    nics, other, idle = nics_of(fleet), second_nic(fleet, 1, "other"), second_nic(fleet, 2, "idle")
    ends = {(0, 1): nics, (1, 2): [None, other, nics[2]]}
    traffic = [
        stamped(flow, nic_by_host[flow.sender], nic_by_host[flow.receiver])
        for flow in fleet.flows
        if (nic_by_host := ends.get(tuple(sorted([flow.sender, flow.receiver]))))
    ]
    verdict = aligned(tmp_path, traffic, [*nics, other, idle])
    assert verdict.exit_status == 0
    check_delays(verdict)
    for nic in (other, nics[2], idle):
        check_times(tmp_path, nic, fleet.hosts[0], close_ns=100)


def test_hosts_may_send_by_one_clock_and_receive_by_another(tmp_path):
    fleet = fleet_of(2, seed=6)
    nics = nics_of(fleet)
    cpus = [second_nic(fleet, number, "cpu", khz=2_400_000, bits=64) for number in (0, 1)]
    traffic = [stamped(flow, cpus[flow.sender], nics[flow.receiver]) for flow in fleet.flows]
    traffic.append(stamped(fleet.flows[0], cpus[0], nics[0]))
    verdict = judge(tmp_path, traffic, "--sent", "posted", *record([*nics, *cpus], tmp_path))
    assert verdict.exit_status == 0
    check_delays(verdict)
    check_times(tmp_path, cpus[1], fleet.hosts[0], close_ns=100)


def test_a_phc_is_aligned_by_its_free_counter_or_else_assumed(tmp_path):
    fleet = fleet_of(2, seed=7, steering="ptp")
    nics = nics_of(fleet)
    phcs = [nic._replace(name=f"{nic.name}.phc", khz=10**6, bits=63, is_phc=True) for nic in nics]
    for folder, held in ((tmp_path / "both", [*nics, *phcs]), (tmp_path / "phc", phcs)):
        folder.mkdir()
        verdict = aligned(folder, traffic_on(fleet, phcs), held)
        assert verdict.report["assumed"] == ("assumed" in verdict.warnings) == (held is phcs)
        check_delays(verdict, rms_ns=100)
        check_times(folder, phcs[1], fleet.hosts[0], close_ns=500)


@pytest.mark.parametrize("flag", ["--output", "--delays"])
def test_no_output_replaces_a_history_that_was_found_in_a_folder(tmp_path, flag):
    histories = record(nics_of(fleet_of(2)), tmp_path)
    [day_file] = tmp_path.glob("h1/history/nic/*")
    (tmp_path / "few.csv").write_text("from,to,sent,received\nh0,h1,5,6\n")
    done = cli(
        "align", tmp_path / "few.csv", "--sent", "wire", *histories, flag, day_file, status=1
    )
    assert "overwrite the input" in done.stderr


def test_clock_names_that_are_missing_or_ambiguous_in_the_histories_are_reported(tmp_path):
    fleet = fleet_of(seed=8, seconds=10)
    nics = [nic._replace(epochs=[NicEpoch(0, 10.5)]) for nic in nics_of(fleet)]
    traffic, histories = traffic_on(fleet, nics), record(nics[:2], tmp_path)
    verdict = judge(tmp_path, traffic, "--sent", "wire", *histories, "--reference", "h1")
    assert verdict.exit_status == 3 and verdict.report["reference"] == "h1/nic"
    assert "no history has it" in verdict.clocks["h2/nic"]["reason"]
    assert set(verdict.timed["from"]) == {"h0/nic", "h1/nic"}

    def refusal(name):
        (tmp_path / "named.csv").write_text(f"from,to,sent,received\n{name},h9,5,6\n")
        return cli("align", tmp_path / "named.csv", "--sent", "wire", *histories, status=1).stderr

    assert "may be h0/nic, h1/nic" in refusal("nic")
    assert "clocks are h0/nic, h1/nic" in refusal("h8") and "HOST=PATH" in refusal("h8")


@pytest.mark.parametrize("lost", [0, 2**16], ids=["carried", "not carried"])
def test_mlx4_stamps_that_may_lack_their_carry(tmp_path, lost):
    fleet = fleet_of(hosts=2)
    nics = nics_of(fleet, *[{"khz": 427_000, "may_lack_carry": True}] * 2)
    traffic = traffic_on(fleet, nics)
    # Make every 40th message of each flow leave at the carry before it, or arrive at the one after.
    for each in traffic:
        early, late = each.sent[::80] % 2**16, -each.received[40::80] % 2**16
        each.sent[::80] -= early + np.uint64(lost)
        each.received[40::80] += late - np.uint64(lost)
        each.true_delay_ns[::80] += early / 0.427
        each.true_delay_ns[40::80] += late / 0.427
    verdict = aligned(tmp_path, traffic, nics)
    assert verdict.missed.empty and verdict.share_timed > 0.99
    check_times(tmp_path, nics[1], fleet.hosts[0])
    [stamp] = nics[1].stamps(np.array([30 * SECOND])).tolist()
    clock = phcsyncd.open_alignment(tmp_path / "fleet.phca").clock(nics[1].name)
    widening_ns = clock.convert(stamp >> 16 << 16).bound_ns - clock.convert(stamp | 1).bound_ns
    assert widening_ns == pytest.approx(2**15 / 0.427, rel=0.01)

"""`latency --by` with long labels, and with many groups that span several blocks of rows."""

import collections
import json

from tests.support.harness import cli
from tests.support.histories import T0

LATENCY = ["latency", "-", "--start", "a", "--end", "b", "--clock", "realtime", "--by", "g"]


def log_of(labels):
    return "a,b,g\n" + "".join(f"{T0 + i},{T0 + 2 * i},{g}\n" for i, g in enumerate(labels))


def test_one_long_label_is_shown_whole_and_swells_no_other_row():
    long = "x" * 20_000
    done = cli(*LATENCY, "--worst", 300, input=log_of([*range(1000), *[long] * 200]))
    [line] = [line for line in done.stdout.splitlines() if len(line) > 200]
    assert line.split()[:2] == [long, "200"]


def test_labels_that_are_too_long_in_all_are_refused():
    done = cli(*LATENCY, input=log_of(f"{i}{'x' * 30_000}" for i in range(100)), status=1)
    assert "over 2,097,152 characters in all" in done.stderr


def test_each_group_has_its_own_figures_however_its_rows_are_spread():
    lines, delays_ns = ["a,b,g\n"], collections.defaultdict(list)
    for i in range(600_000):
        # New groups keep appearing, and the rows of group 5 have no delay.
        group, delay_ns = i % (7 + i // 2000), i * 7919 % 5003 - 100
        lines.append(f"{T0 + i},{'' if group == 5 else T0 + i + delay_ns},{group}\n")
        delays_ns[str(group)].append(delay_ns)
    report = json.loads(cli(*LATENCY, "--allow-blank", "--json", input="".join(lines)).stdout)
    assert list(report["groups"]) == sorted(delays_ns, key=int)
    blank = report["groups"].pop("5")
    assert (blank["rows"], blank["skipped"]) == (0, len(delays_ns["5"]))
    for name, found in report["groups"].items():
        own = sorted(delays_ns[name])
        assert (found["rows"], found["skipped"]) == (len(own), 0)
        assert found["negative"] == sum(delay_ns < 0 for delay_ns in own)
        ranks = {"min": 0, "p50": (len(own) - 1) // 2, "max": -1}
        assert {key: found["delay_ns"][key] for key in ranks} == {k: own[ranks[k]] for k in ranks}

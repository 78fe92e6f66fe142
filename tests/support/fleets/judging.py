"""Runs `phcsyncd align` on messages whose delays are known, and compares its results with them."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.harness import cli


class Traffic(NamedTuple):
    """The stamps and true delays of the messages from one clock to another."""

    sender: str
    receiver: str
    sent: np.ndarray
    received: np.ndarray
    true_delay_ns: np.ndarray

    def take(self, which):
        """Return the messages that a NumPy index or mask selects."""
        return Traffic(*self[:2], *(column[which] for column in self[2:]))


def traffic_of(fleet, axis="oscillator"):
    """Return a `Traffic` for each flow of a fleet, stamped by the hosts' clock `axis`."""
    return [
        Traffic(
            f"h{flow.sender}",
            f"h{flow.receiver}",
            *fleet.stamps(flow, axis),
            np.rint(flow.received_ns - flow.sent_ns),
        )
        for flow in fleet.flows
    ]


def table_of(traffic):
    """Return a list of `Traffic` as one Arrow table of messages, in the form that `align` reads."""
    counts = [len(each.sent) for each in traffic]
    flow_of_row = np.repeat(np.arange(len(traffic), dtype=np.int32), counts)
    return pa.table(
        {
            "from": pa.array([each.sender for each in traffic]).take(flow_of_row),
            "to": pa.array([each.receiver for each in traffic]).take(flow_of_row),
            "sent": np.concatenate([each.sent.astype(np.uint64) for each in traffic]),
            "received": np.concatenate([each.received.astype(np.uint64) for each in traffic]),
            "true_delay_ns": np.concatenate([each.true_delay_ns for each in traffic]),
        }
    )


class Verdict:
    """The results of one run of `align`.

    `report` is its JSON, which `clocks` and `links` index by name. `rows` is its table of delays,
    with each row's error added, and `timed` has only the rows that were given a delay.
    """

    def __init__(self, done, delays):
        self.exit_status, self.warnings = done.returncode, done.stderr
        self.report, self.rows = json.loads(done.stdout), delays.to_pandas(ignore_metadata=True)
        self.rows["error_ns"] = self.rows.delay_ns - self.rows.true_delay_ns
        self.clocks = {clock["clock"]: clock for clock in self.report["clocks"]}
        self.links = {(link["from"], link["to"]): link for link in self.report["links"]}
        self.timed = self.rows.dropna(subset="delay_ns")

    @property
    def share_timed(self):
        return len(self.timed) / len(self.rows)

    @property
    def rms_ns(self):
        return np.sqrt(np.mean(self.timed.error_ns**2))

    @property
    def missed(self):
        """The rows whose interval does not contain the true delay."""
        rows = self.timed
        return rows[~rows.true_delay_ns.between(rows.delay_least_ns, rows.delay_most_ns)]

    def between(self, *names):
        """Return the rows whose sender and receiver are both among `names`."""
        return self.rows[self.rows["from"].isin(names) & self.rows["to"].isin(names)]


def judge(folder, table, *options):
    """Run `align` on an Arrow table or a list of `Traffic`, and return the results.

    The alignment file is left in `folder`, as fleet.phca.
    """
    messages, delays = folder / "messages.parquet", folder / "delays.parquet"
    pq.write_table(table if isinstance(table, pa.Table) else table_of(table), messages)
    outputs = "--delays", delays, "--output", folder / "fleet.phca", "--json"
    done = cli("align", messages, *outputs, *options, status=None)
    assert done.returncode in (0, 3), done.stderr
    return Verdict(done, pq.read_table(delays))

import sys

import click

from phcsyncd.daemon.replay import Player
from phcsyncd.formats.trace import ANSWER_COLUMNS, read_queries, read_trace
from phcsyncd.model.burst import Pair, Settings
from phcsyncd.status import STATUS_WORDS


@click.command("replay")
@click.argument("trace_path", metavar="TRACE")
@click.argument("queries_path", metavar="QUERIES")
def command(trace_path: str, queries_path: str) -> None:
    """Answer queries from a trace, as the daemon would have."""
    with (
        open(trace_path, encoding="utf-8-sig", errors="replace") as trace_file,
        open(queries_path, encoding="utf-8-sig", errors="replace") as queries_file,
    ):
        trace = read_trace(trace_file, trace_path)
        queries = read_queries(queries_file, queries_path)
        player = Player(trace.counter, Settings(interval_ns=trace.interval_ns), trace.bursts)
        write = sys.stdout.write
        write(ANSWER_COLUMNS + "\n")
        for asked_raw_ns, stamp, realtime_ns in queries:
            if realtime_ns is None:
                time = player.ask(asked_raw_ns, stamp)
            else:
                time = player.ask_checked(Pair(asked_raw_ns, realtime_ns), trace.pair_ns, stamp)
            answer = f"{time.time_ns},{time.bound_ns}" if time.status.has_time else ","
            write(f"{asked_raw_ns},{stamp},{answer},{STATUS_WORDS[time.status]}\n")

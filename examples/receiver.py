"""Receives datagrams on a UD queue pair, and prints the time at which the NIC completed each.

    python receiver.py DEVICE [COUNT [CLOCK]]

It also prints how long each completion took to reach this program. COUNT is 10 by default, and
CLOCK, the name of the daemon's clock, is the same as DEVICE.
"""

import errno
import sys
import time

from pyverbs.cq import CQEX, CqInitAttrEx, PollCqAttr
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR

import phcsyncd

# These are given as numbers, because pyverbs has moved its enums between releases.
WC_EX_WITH_COMPLETION_TIMESTAMP, ACCESS_LOCAL_WRITE, QPT_UD = 128, 1, 4
DEPTH, MESSAGE_BYTES, QKEY = 64, 4096 + 40, 0x11111111


def receive(device: str, count: int, clock_name: str) -> None:
    """Set up a queue pair on `device`, and print a line for each of `count` completions."""
    context = Context(name=device)
    attributes = context.query_device_ex()
    if not attributes.hca_core_clock or not attributes.completion_timestamp_mask:
        sys.exit(f"{device} does not stamp completions; see `phcsyncd doctor`")
    clock = phcsyncd.open(clock_name, wait=5)

    # This flag gives stamps in cycles. The WALLCLOCK flag would give PHC time instead, which the
    # clock NAME.phc converts.
    cq = CQEX(context, CqInitAttrEx(cqe=DEPTH, wc_flags=WC_EX_WITH_COMPLETION_TIMESTAMP))
    pd = PD(context)
    mr = MR(pd, DEPTH * MESSAGE_BYTES, ACCESS_LOCAL_WRITE)
    settings = QPAttr()
    settings.qkey = QKEY
    # When it is given `settings`, pyverbs brings a UD queue pair to the ready state itself.
    qp = QP(pd, QPInitAttr(QPT_UD, scq=cq, rcq=cq, cap=QPCap(max_recv_wr=DEPTH)), settings)

    def post(slot: int) -> None:
        piece = SGE(mr.buf + slot * MESSAGE_BYTES, MESSAGE_BYTES, mr.lkey)
        qp.post_recv(RecvWR(wr_id=slot, num_sge=1, sg=[piece]))

    for slot in range(DEPTH):
        post(slot)
    print(f"listening on queue pair {qp.qp_num}, with qkey {QKEY:#x}", file=sys.stderr)

    polling = PollCqAttr()
    for _ in range(count):
        while (error := cq.start_poll(polling)) == errno.ENOENT:
            pass
        seen_ns = time.time_ns()
        if error or cq.status:
            sys.exit(f"a receive failed: error {error}, status {cq.status}")
        stamp, slot = cq.read_timestamp(), cq.wr_id
        cq.end_poll()
        try:
            t = clock.convert(stamp)
        except phcsyncd.NoTime as refusal:
            print(f"stamp={stamp} status={refusal.status.name.lower()}")
        else:
            print(
                f"stamp={stamp} status={t.status.name.lower()} time_ns={t.time_ns} "
                f"bound_ns={t.bound_ns} delay_ns={seen_ns - t.time_ns}"
            )
        post(slot)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: receiver.py DEVICE [COUNT [CLOCK]]")
    device, count, clock_name = (*sys.argv[1:], *("10", sys.argv[1])[len(sys.argv) - 2 :])
    try:
        receive(device, int(count), clock_name)
    except (phcsyncd.Error, PyverbsError, OSError) as failure:
        sys.exit(str(failure))

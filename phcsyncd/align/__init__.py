"""Aligns the clocks of many hosts from a log of their messages, and finds one-way delays.

No message arrives before it leaves. So a message from A to B is an upper limit on B's offset from
A, and a message from B to A is a lower limit. Between messages, the offset is limited by how fast a
crystal's frequency can drift. A steered clock has no such limit, so the work is done on free
counters, and the hosts' histories convert other stamps to and from those. As in the clock model,
the bounds are worst-case and never rely on the estimate. docs/alignment.md is the user's guide.

The modules need NumPy and SciPy. This file imports nothing, so that the command can check for them
first.

Terms

    axis            A counter's nanoseconds at its nominal rate, with its wraps undone and its
                    epochs laid out one after another. This is not the `Axis` of `convert`, which
                    names the timescale of a converted time.
    flow            The messages in one direction between two clocks.
    session         A period in which a counter stamped messages with no reset, and with no
                    silence of over two minutes.
    exchange        The messages in both directions between two sessions, with no such silence.
    apparent delay  A message's receive stamp minus its send stamp. It is the true delay plus the
                    receiver's offset from the sender.
    slack           The bound on the error of a message's two stamps together.
    upper envelope  The largest offset, at each time, that one direction's apparent delays allow.
    link            What one exchange shows: an envelope for each direction, and an estimate of
                    the offset between them. An exchange that no offset fits is *contradictory*.
    knot            One of the evenly spaced instants at which an offset is solved. The offset is
                    linear between knots.
    assumed         The status of an interval that rests on a steered clock. It holds only if that
                    clock was not stepped, and its frequency changed no faster than `link.STEERED`
                    allows.
    reference       The counter to which all the others are aligned.
    main counter    The counter of a host that took the most stamps.
    queueing delay  The part of a message's delay above the least delay of its direction.

The path from a table of messages to the alignment file, which pipeline.py directs

    1. tables.py    The rows are read, and sorted into a flow for each pair of names.
    2. clocks.py    Each name is resolved to a clock, whose history gives its axis.
    3. counters.py  The stamps are unwrapped, and converted to the axes of free counters.
    4. link.py      Each exchange is fitted, which gives a link.
    5. network.py   The links are solved together, which maps each counter to the reference.
    6. delays.py    Each message gets its delay and an interval,
       report.py    and those are summarised for each clock and each direction.
    7. export.py    Every clock of each host is mapped to the reference's time, and
                    `history/alignment_file.py` writes the result.

aligner.py runs steps 2 to 5, which touch no table and no output. Two modules hold the types that
the steps share: messages.py has the flows and the sessions, and clock_map.py has the piecewise
linear maps between clocks.
"""

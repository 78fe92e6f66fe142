"""The Python reader, which converts stamps to times, and the clients of the daemon's socket.

A stamp is a value of a NIC's counter. A segment is a straight line from a range of stamps to
CLOCK_REALTIME, with an error bound. A store holds one clock's segments, and there are three kinds.
The search through the segments is C code that all three share with phcsync.h.

    store.py         The Store protocol, and Coverage, which summarises what a store holds.
    shared.py        The store in the daemon's shared memory, and `open`.
    history.py       The store over history files, and `open_history`.
    alignment.py     The stores over an alignment file, and `open_alignment`.
    lookup.py        Conversion from stamps to times, and back, on any store.
    causes.py        Explanations of why a stamp got no time.
    clock.py         Clock, the public class that wraps a store.

The socket's clients ask the daemon to do the same conversions.

    protocol.py      Encoding of requests and decoding of replies, with no I/O.
    client.py        The blocking client, and `connect`.
    async_client.py  The asyncio client, and `connect_async`.
    readiness.py     Waiting until the daemon's clocks are tracking, for `phcsyncd wait`.

Users' programs import this package, so it must import no third-party package.
"""

"""Code that the tests and the benchmarks share. The fixtures are in tests/conftest.py.

Running the product:

    harness            real daemons and commands, and the true time of a stamp
    commands           runs a command in a fork, which is faster than a new interpreter
    converting         runs the file converters in the test's own process
    logs               converts logs of stamps that have chosen modification times
    pollers            readers that keep checking fresh answers in the background
    library            builds libphcsync, and Go and Rust programs that use it
    manual             compares a command's output with the manual's
    copies, mutation   altered copies of the package, for sanitizers and mutation tests

Devices and other programs:

    nics               emulated hosts with PHCs and RDMA functions (tests/rigs/phc)
    hcas               emulated adapters for the real libibverbs (tests/rigs/verbs)
    time_daemons       a real chronyd, and stand-ins for chronyd and ptp4l
    prometheus         a real Prometheus with the shipped config

Files with known contents:

    timelines          timelines in shared memory
    histories          histories of clocks
    stores             the same segments in either of those two forms
    counter_scenarios  random segments with wraps, steps, resets and gaps
    event_histories    histories with known steps and slews
    thinned_days       thinned histories
    utc_histories      UTC histories, for tests of their format
    utc_recording      UTC histories with chosen bounds, for conversion to UTC
    utc_scenarios      UTC histories with chosen events, for audits and event lists
    alignments         alignment files
    captures           pcap and pcapng files

Simulations in which the true times are known:

    world              one host in exact arithmetic, which a test disturbs step by step
    traces/            noisy hosts, for the model's accuracy and bounds
    fleets/            hosts that exchange messages, for `align`
"""

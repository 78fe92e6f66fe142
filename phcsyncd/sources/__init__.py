"""Finds the host's hardware counters and reads them against CLOCK_MONOTONIC_RAW.

A source is an open counter: a NIC's free-running cycle counter, a PTP hardware clock (PHC), or the
CPU's counter. Each read of a source returns a burst, which is a few readings taken back to back. A
reading is a counter value and its bracket, the two RAW times between which the counter was read.
The `model` package fits a clock to those bursts. Nothing here adjusts a clock.

The modules fall into four groups:

- The interface. `base` defines a source and its errors. `kind` defines a kind of source, which is
  what the config's `source` names. `registry` lists the kinds and opens the best one for a clock. A
  new kind is one file and one line in `registry`.
- The kinds: `register`, `verbs`, `ptp`, `page`, `cpu` and `simulated`.
- Access to devices. `ptp_ioctls` and `uverbs` wrap the kernel's interfaces. `phc_reader` and
  `direct` validate what those return. `budget` limits the rate of reads, `phy` keeps them away from
  a PHY's whole second, and `card` shares one open PHC among the clocks that need it.
- Finding devices: `discovery`, which uses `sysfs` and `addresses`.
"""

"""Bounds how far CLOCK_REALTIME is from UTC, using what the host's time daemon reports.

Only the daemon that steers the system clock knows how far off that clock may be. `chrony` and
`ptp4l` each query one such daemon in its own protocol, and return a `UtcReading`, which `reading`
defines. They only ask, and never change a daemon's settings.

`tracker` turns a series of readings into the present bound and into periods for the history. It
adds the steps and slews that the time daemon has not noticed yet. `period` defines those two
results, and a table that looks up the bound by time. `phc_distance` finds how far the system clock
strayed from ptp4l's PHC between two polls. The thread that drives all this is in
`daemon/utc_thread.py`.
"""

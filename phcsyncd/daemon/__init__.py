"""The service: it samples each NIC's counter, and publishes timelines that readers convert with.

The daemon is one main process, and one sampler process for each card. A driver call can hang or
crash, so counters are read only in the samplers, where a fault affects one card. Readers use shared
memory directly, and so depend on neither process to get an answer.

    Main process
        Event loop       main.py             Start-up, reload, the one-second tick, shutdown.
                         supervisor.py       Matches clocks and samplers to the config and devices.
                         sampler_process.py  Starts, watches and restarts each sampler.
                         clock_state.py      Each clock's state, and its timeline file.
                         system_clocks.py    Serves realtime, monotonic and monotonic_raw.
                         socket/             The Varlink socket.
                         metrics.py          The Prometheus metrics, and their HTTP server.
        History thread   history_thread.py   Copies settled segments to disk, and thins old days.
                         recorders.py        Copies each clock and the bound to UTC to day files.
        UTC thread       utc_thread.py       Publishes and records the bound to UTC, once a second.
                         utc_poller.py       Chooses the time daemon, and polls it.
                         utc_phc.py          Extends a bound on a PHC to the system clock.
        Discovery thread                     Runs briefly, when the supervisor looks for devices.

    Sampler processes    sampler/            Read counters, run the model and write the timelines.

A sampler gets its job as command-line arguments, and sends reports back through a pipe. Segments
never pass through that pipe: the main process reads them from shared memory, as any reader does.

config/ reads the config and plans the clocks. runtime_dir.py, systemd.py and log.py connect the
main process to the host. doctor/, record.py and replay.py serve the commands of the same names,
which use the daemon's parts without running it.

This file must import nothing. Every sampler imports it on the way to sampler/, and samplers must
start quickly and load no third-party package.
"""

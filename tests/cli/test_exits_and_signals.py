"""How commands end: on a repeated option, a broken stream, a signal, or lack of room or memory."""

import os
import resource
import signal
import subprocess
from functools import partial

import click
import pytest

from phcsyncd.cli import _group, refuse_repeats
from tests.support.converting import CONVERT, HISTORY, expand_placeholders
from tests.support.harness import COMMAND, ROOT, cli, compile_c
from tests.support.histories import FIRST

ROWS = expand_placeholders("@\n") * 50_000  # more than a pipe holds
PIPED = [*CONVERT, "--input", "-"]


def single_options(command=_group, path=()):
    """Yield the command path and the flag of every option that takes a single value."""
    for option in command.params:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            yield path, option.opts[0]
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from single_options(command.get_command(context, name), (*path, name))


def test_every_single_valued_option_is_refused_if_given_two_values():
    options = list(single_options())
    assert {(("history", "plot"), "--since"), ((), "--state-dir")} <= set(options)
    for path, flag in options:
        refuse_repeats(_group, "phcsyncd", [*path, flag, "a", f"{flag}=a"])
        with pytest.raises(click.UsageError, match=f"{flag} is given twice"):
            refuse_repeats(_group, "phcsyncd", [*path, flag, "a", f"{flag}=b"])


def test_an_option_given_before_and_after_the_command_must_have_one_value():
    assert "nic" in cli("--state-dir", HISTORY, "history", "info", "--state-dir", HISTORY).stdout
    done = cli("--state-dir", "a", "history", "info", "--state-dir", HISTORY, status=2)
    assert "--state-dir is given twice" in done.stderr


def redirect_to_full_disk(fd):
    """Make every write to the descriptor fail with ENOSPC."""
    os.dup2(os.open("/dev/full", os.O_WRONLY), fd)


def break_pipe(fd):
    """Make every write to the descriptor fail with EPIPE."""
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, fd)


@pytest.mark.parametrize(
    ("arguments", "break_stream", "fd", "message"),
    [
        (PIPED, os.close, 0, "standard input is closed; name a file"),
        (PIPED, os.close, 1, "standard output is closed; send it to a file or a pipe"),
        (["--version"], os.close, 1, "standard output is closed; send it to a file or a pipe"),
        ([*CONVERT, FIRST], redirect_to_full_disk, 1, "standard output: No space left on device"),
        (PIPED, break_pipe, 1, ""),
    ],
)
def test_a_broken_stream_fails_with_one_line_at_most(arguments, break_stream, fd, message):
    done = cli(
        *arguments, input=expand_placeholders("@\n"), preexec_fn=partial(break_stream, fd), status=1
    )
    assert done.stderr == (message and f"phcsyncd: {message}\n")


def test_record_fails_with_the_cause_if_the_trace_cannot_be_written(daemon):
    command = ["record", "--clock", "sim", "--seconds", 0.1, "--output", "-"]
    assert (
        "No space"
        in daemon.cli(*command, preexec_fn=partial(redirect_to_full_disk, 1), status=1).stderr
    )


@pytest.mark.parametrize("break_stream", [os.close, redirect_to_full_disk, break_pipe])
def test_streams_that_the_work_does_not_need_may_be_broken(break_stream, tmp_path):
    (tmp_path / "in").write_text(expand_placeholders("@\nx\n"))
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    cli(*CONVERT, *files, preexec_fn=lambda: [break_stream(fd) for fd in (2, 1, 0)], status=3)
    assert (tmp_path / "out").read_text().endswith(expand_placeholders("axis\n@,OK\nx,,,invalid\n"))


@pytest.fixture(scope="module")
def like_nfs(tmp_path_factory):
    """Return an environment in which O_TMPFILE fails, as on NFS, so scratch files have names."""
    library = tmp_path_factory.mktemp("c") / "no_tmpfile.so"
    compile_c(library, ROOT / "tests/c/no_tmpfile.c", "-shared", "-fPIC")
    return os.environ | {"LD_PRELOAD": str(library)}


def signalled(folder, number, handling=signal.SIG_DFL, env=None):
    """Send a signal to `convert` while it writes over an existing output file.

    Return its exit status, and the number of files in the folder when the signal was sent.
    """
    (folder / "out").write_text("earlier")
    with subprocess.Popen(
        list(map(str, [*COMMAND, *PIPED, "--output", folder / "out"])),
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        preexec_fn=lambda: number == signal.SIGKILL or signal.signal(number, handling),
    ) as process:
        process.stdin.write(ROWS.encode())
        process.stdin.flush()
        count = len(os.listdir(folder))
        process.send_signal(number)
        _, stderr = process.communicate()
    assert b"Traceback" not in stderr and os.listdir(folder) == ["out"]
    return process.returncode, count


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGHUP, 129), (signal.SIGINT, -2), (signal.SIGQUIT, 131), (signal.SIGTERM, 143)],
)
def test_a_signal_leaves_no_scratch_file(tmp_path, like_nfs, number, status):
    assert signalled(tmp_path, number, env=like_nfs) == (status, 2)
    assert (tmp_path / "out").read_text() == "earlier"


def test_sigkill_leaves_no_scratch_file_where_o_tmpfile_works(tmp_path):
    assert signalled(tmp_path, signal.SIGKILL) == (-9, 1)
    assert (tmp_path / "out").read_text() == "earlier"


def test_nohup_is_respected(tmp_path, like_nfs):
    assert signalled(tmp_path, signal.SIGHUP, signal.SIG_IGN, like_nfs) == (0, 2)
    assert (tmp_path / "out").read_text().count("settled") == ROWS.count("\n")


def limited(kind, size):
    """Return a function that sets a resource limit, for use as `preexec_fn`."""
    return partial(resource.setrlimit, kind, (size, size))


def test_a_file_size_limit_gives_a_message_and_leaves_no_output(tmp_path):
    limit = limited(resource.RLIMIT_FSIZE, 100_000)
    done = cli(*PIPED, "--output", tmp_path / "out", input=ROWS, preexec_fn=limit, status=1)
    assert "out: File too large; make room" in done.stderr and not os.listdir(tmp_path)


@pytest.mark.slow
def test_latency_reports_running_out_of_memory():
    text = "a,b\n" + f"{17 * 10**17},{17 * 10**17 + 1000}\n" * 1_500_000
    command = ["latency", "-", "--start", "a", "--end", "b", "--clock", "realtime"]
    done = cli(*command, input=text, preexec_fn=limited(resource.RLIMIT_DATA, 40 << 20), status=1)
    assert "out of memory" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", [resource.RLIMIT_DATA, resource.RLIMIT_AS])
@pytest.mark.parametrize("mib", [50, 70])
def test_align_reports_too_little_memory_to_load_numpy(kind, mib):
    command = ["align", "-", "--sent", "wire", "--stamps", "unsteered"]
    done = cli(*command, input="", preexec_fn=limited(kind, mib << 20), status=1)
    assert "out of memory" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", [resource.RLIMIT_DATA, resource.RLIMIT_AS])
@pytest.mark.parametrize("mib", [50, 70, 90])
def test_plot_reports_too_little_memory_to_load_matplotlib(tmp_path, kind, mib):
    command = ["history", "plot", "--history", HISTORY, "--output", tmp_path / "a.png"]
    done = cli(*command, preexec_fn=limited(kind, mib << 20), status=1)
    assert "memory" in done.stderr.lower() and not os.listdir(tmp_path)

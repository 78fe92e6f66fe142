"""Runs `phcsyncd` commands without starting a new interpreter for each.

A new Python process spends 0.1 to 0.6 s on its imports, which is far longer than most commands in
the tests take to run. So the test process imports the package once, and calls the command's `main`
in a fork of itself. The fork has its own pipes, environment and working directory, so the command
behaves as it would from a shell, and can leave nothing behind in the test process.
"""

import contextlib
import functools
import gc
import importlib
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import phcsyncd
import phcsyncd.cli

#: The dynamic linker and the interpreter read these variables only as a process starts.
_START_UP_VARIABLES = ("LD_", "PYTHON", "LANG", "LC_")
#: The package imports these inside its functions, so each command would load them anew.
_LAZY_DEPENDENCIES = ("bs4.dammit", "xopen", "pyarrow.compute", "pyarrow.parquet")


def needs_new_process(env=None, **options):
    """Tell whether these options of `subprocess.run` only take effect in a new interpreter."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        return True  # A fork can deadlock on a lock of the sanitizer that another thread holds.
    changes = (env or os.environ).items() ^ os.environ.items()
    return bool(options.keys() - {"input", "text", "cwd"}) or any(
        name.startswith(_START_UP_VARIABLES) for name, _ in changes
    )


@functools.cache
def _import_package():
    modules = [module.name for module in pkgutil.walk_packages(phcsyncd.__path__, "phcsyncd.")]
    for name in [*modules, *_LAZY_DEPENDENCIES]:
        if not name.endswith("__main__"):
            with contextlib.suppress(ImportError):  # The guest has none of the optional packages.
                importlib.import_module(name)
    # The collector would otherwise walk all these objects again and again, and in a fork that
    # copies every page that holds one.
    gc.freeze()


def run_in_fork(arguments, input=None, text=True, env=None, cwd=None):
    """Run one command, and return what `subprocess.run` would with `capture_output`."""
    _import_package()
    (child_in, stdin), (stdout, child_out), (stderr, child_err) = os.pipe(), os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        _be_command(arguments, (child_in, child_out, child_err), env, cwd)
    for fd in (child_in, child_out, child_err):
        os.close(fd)
    with ThreadPoolExecutor() as threads:
        threads.submit(_write, stdin, input.encode() if text and input else input or b"")
        outputs = [threads.submit(_read, fd, text) for fd in (stdout, stderr)]
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except BaseException:  # The test has timed out or was interrupted.
            os.kill(pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(arguments, status, *(each.result() for each in outputs))


def _write(fd, data):
    with contextlib.suppress(BrokenPipeError), open(fd, "wb") as pipe:
        pipe.write(data)


def _read(fd, text):
    with open(fd, "r" if text else "rb") as pipe:
        return pipe.read()


def _be_command(arguments, fds, env, cwd):
    """Turn the fork into the command. This function never returns."""
    status = 1
    try:
        # The test's own objects must not be collected here, as some delete files when they are.
        gc.freeze()
        for number, fd in enumerate(fds):
            os.dup2(fd, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        streams = [open(fd, mode, closefd=False) for fd, mode in enumerate("rww")]  # noqa: SIM115
        sys.stdin, sys.stdout, sys.stderr = streams
        sys.stderr.reconfigure(errors="backslashreplace")
        sys.argv = ["phcsyncd", *arguments]
        if env is not None:
            os.environ.clear()
            os.environ.update({name: str(value) for name, value in env.items()})
        time.tzset()
        os.chdir(cwd or ".")
        _print_warnings()
        phcsyncd.cli.main()
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stderr.flush()
        os._exit(status)


def _print_warnings():
    """Undo pytest's capture of warnings and logs, so that the test sees what a user would."""
    logging.root.handlers.clear()
    warnings.showwarning = lambda *about, **_: sys.stderr.write(warnings.formatwarning(*about[:4]))
    warnings.simplefilter("ignore", DeprecationWarning)

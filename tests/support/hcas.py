"""Builds and runs the emulated RDMA adapters of tests/rigs/verbs, for the real libibverbs."""

import contextlib
import subprocess

from tests.support.harness import ROOT, compile_c

RIG = ROOT / "tests/rigs/verbs"


def build(folder):
    """Compile the rig's preloaded library and its ticker into `folder`, and return `folder`."""
    shim = [RIG / "shim.c", RIG / "queues.c", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
    compile_c(folder / "shim.so", *shim)
    compile_c(folder / "ticker", RIG / "ticker.c")
    return folder


@contextlib.contextmanager
def running(built, root):
    """Run the ticker, and yield the environment in which a program sees the adapters.

    The adapters are mlx4_0, mlx5_0 and ionic_0. `built` is the folder from `build`, and the ticker
    creates their sysfs tree and device nodes under `root`.
    """
    with subprocess.Popen([built / "ticker", root], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield {
                "FAKEHCA_ROOT": root,
                "SYSFS_PATH": root / "sys",
                "LD_PRELOAD": built / "shim.so",
            }
        finally:
            process.terminate()


def verbs_config(*devices):
    """Return a config with a `verbs` clock for each device, named after the device."""
    return "".join(f'[[clock]]\nname = "{d}"\nsource = "verbs"\ndevice = "{d}"\n' for d in devices)

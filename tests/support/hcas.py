"""The emulated adapters of tests/rigs/verbs."""

import contextlib
import subprocess

from tests.support.harness import ROOT, compile_c

RIG = ROOT / "tests/rigs/verbs"


def build(folder):
    shim = [RIG / "shim.c", RIG / "queues.c", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
    compile_c(folder / "shim.so", *shim)
    compile_c(folder / "ticker", RIG / "ticker.c")
    return folder


@contextlib.contextmanager
def running(built, root):
    """Yields the environment in which a program sees mlx4_0, mlx5_0 and ionic_0."""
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
    return "".join(f'[[clock]]\nname = "{d}"\nsource = "verbs"\ndevice = "{d}"\n' for d in devices)

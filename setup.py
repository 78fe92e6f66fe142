"""The one C extension; everything else is in pyproject.toml."""

from setuptools import Extension, setup

native = Extension(
    "phcsyncd._native",
    sources=[
        "phcsyncd/linux/clocks.c",
        "phcsyncd/history/archive.c",
        "phcsyncd/timeline/module.c",
        "phcsyncd/timeline/reader.c",
        "phcsyncd/timeline/store.c",
        "phcsyncd/timeline/timeline.c",
    ],
    depends=["phcsyncd/timeline/native.h", "phcsyncd/timeline/phcsync.h"],
    include_dirs=["phcsyncd/timeline"],
    extra_compile_args=["-O3", "-std=gnu11", "-Wall", "-fvisibility=hidden"],
    py_limited_api=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})

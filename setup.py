"""The one C extension; everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "phcsyncd.native._core",
    sources=sorted(glob("phcsyncd/native/*.c")),
    depends=sorted(glob("phcsyncd/native/**/*.h", recursive=True)),
    include_dirs=["phcsyncd/native/include"],
    extra_compile_args=["-O3", "-std=gnu11", "-Wall", "-fvisibility=hidden"],
    py_limited_api=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})

"""Builds the two C extensions. The rest of the packaging is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup


def extension(folder: str, name: str) -> Extension:
    """Describe the extension that is built from every C file in a folder."""
    return Extension(
        f"{folder.replace('/', '.')}.{name}",
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob("phcsyncd/native/**/*.h", recursive=True)),
        include_dirs=["phcsyncd/native/include"],
        extra_compile_args=["-O3", "-std=gnu11", "-Wall", "-fvisibility=hidden"],
        py_limited_api=True,
    )


setup(
    ext_modules=[
        extension("phcsyncd/native", "_core"),
        extension("phcsyncd/native/bulk", "_loops"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

"""Compiles the core's hot modules with mypyc when a wheel is built. All else is declared in pyproject.toml.

Without a C compiler, in an editable install, or with MILENA_COMPILE=0, the same modules run as Python.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# No module that defines a msgspec struct may be listed: mypyc erases the annotations that msgspec reads.
COMPILED = (
    "translator.py",
    "mode.py",
    "jsonio.py",
    "bodies.py",
    "losses/policy.py",
    "losses/remainders.py",
    "losses/report.py",
    "passes/*.py",
    "streams/*.py",
    "wire/**/*.py",
    "formats/*/*.py",
)
# Counts and embeddings gain too little to be worth the time.
EXCEPT = (
    "counts.py",
    "embeddings.py",
    "__init__.py",
    "fast_path.py",
    "streams/state.py",
    "stream_state.py",
    "formats/ir/*.py",
)


class BuildIfPossible(build_ext):
    def run(self) -> None:
        self.parallel = os.cpu_count()  # The core is one C file, and each module has a small one beside it.
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError) as error:
            print(f"milena: the core stays uncompiled: {error}", file=sys.stderr)
            for output in self.get_outputs():
                Path(output).unlink(missing_ok=True)


def core_extensions(scratch: Path) -> list[Extension]:
    from mypyc.build import mypycify

    # mypy names a module by its folders, so it needs the core where it will be installed.
    core = shutil.copytree("ir", scratch / "source/milena/ir")
    (core.parent / "__init__.py").touch()
    paths = sorted(str(path) for glob in COMPILED for path in core.glob(glob) if not any(map(path.match, EXCEPT)))
    extensions = mypycify(
        ["--config-file=", f"--cache-dir={scratch / 'mypy'}", *paths],
        opt_level="1",  # Higher levels take three times as long, and the code that they make is no faster.
        debug_level="0",
        group_name="milena.ir.core",
        target_dir=str(scratch / "c"),
    )
    if sys.platform == "linux":
        for extension in extensions:
            extension.extra_compile_args = [*extension.extra_compile_args, "-fno-plt", "-fvisibility=hidden"]
    return extensions


if "bdist_wheel" in sys.argv:
    # A folder of its own, so that nothing compiled from older sources can end up in the wheel.
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:
        scratch = Path(os.path.relpath(folder))
        setup(
            ext_modules=core_extensions(scratch) if os.environ.get("MILENA_COMPILE") != "0" else [],
            cmdclass={"build_ext": BuildIfPossible},
            options={"build": {"build_base": str(scratch / "build")}},
        )
else:
    setup()

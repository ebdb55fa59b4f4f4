"""Runs `milena` as a fork of a process that has already imported it.

The tests run it hundreds of times, and the imports are most of each start. A fork is a process like any other, to be
signalled and killed. Only pytest turns this on. Benchmarks, long fault runs and tests that use MILENA themselves start
the real command.
"""

import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from milena.topics.broker.child_process import die_with_parent

MILENA = [sys.executable, "-m", "milena.workers"]

_SERVICES = ("translator.app", "executor.service", "gateway.service", "cli.worker", "cli.execute", "cli.gateway")
_context = None


def fork_from_now_on():
    global _context
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload([__name__, *(f"milena.workers.{name}" for name in _SERVICES)])
    multiprocessing.forkserver.ensure_running()


def start_service(arguments, log, env=None, cwd=None):
    """A process of `milena ARGUMENTS`, whose output goes to the file `log`."""
    arguments = list(map(str, arguments))
    with open(log, "ab") as output:
        if _can_fork(env):
            return _Fork(arguments, log, log, env, cwd)
        options = {"stdout": output, "stderr": output, "preexec_fn": die_with_parent()}
        return subprocess.Popen([*MILENA, *arguments], env=env, cwd=cwd, **options)


def run_command(arguments, timeout, env=None, cwd=None, **options):
    """Gives the CompletedProcess, with its output as text."""
    arguments = list(map(str, arguments))
    if options or not _can_fork(env):
        options |= {"capture_output": True, "encoding": "utf-8", "timeout": timeout}
        return subprocess.run([*MILENA, *arguments], env=env, cwd=cwd, **options)
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out"), Path(folder, "err")
        process = _Fork(arguments, *outputs, env, cwd)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, status, *(each.read_text("utf-8") for each in outputs))


def _can_fork(env):
    return _context and (env or os.environ).get("PYTHONPATH") == os.environ.get("PYTHONPATH")


def _run(arguments, outputs, environment, folder):
    from milena.workers.cli import main

    multiprocessing.current_process().daemon = False  # Or it could start no helper process.
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    for number, path in enumerate(outputs, 1):
        with open(path, "ab") as output:
            os.dup2(output.fileno(), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    main(arguments, prog_name="milena")


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)


class _Fork:
    """What the tests use of a Popen."""

    def __init__(self, arguments, stdout, stderr, env, cwd):
        self.args = [*MILENA, *arguments]
        place = list(map(os.path.abspath, (stdout, stderr))), dict(env or os.environ), cwd or os.getcwd()
        self._process = _context.Process(target=_run, args=(arguments, *place), daemon=True)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

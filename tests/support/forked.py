"""Starts `milena` as a fork of a process that has already imported it.

The tests start some five hundred services, and the imports are nine tenths of each start. A fork is a process like any
other, to be signalled and killed. Benchmarks and long fault runs start the real command, and so do the tests of the
command line itself: only pytest turns this on.
"""

import multiprocessing.forkserver
import os
import subprocess
import sys
import threading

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
    arguments, env = list(map(str, arguments)), dict(env or os.environ)
    with open(log, "ab") as output:
        if _context and env.get("PYTHONPATH") == os.environ.get("PYTHONPATH"):
            return _Fork(arguments, os.path.abspath(log), env, cwd or os.getcwd())
        options = {"stdout": output, "stderr": output, "preexec_fn": die_with_parent()}
        return subprocess.Popen([*MILENA, *arguments], env=env, cwd=cwd, **options)


def _run(arguments, log, environment, folder):
    from milena.workers.cli import main

    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    main(arguments, prog_name="milena")


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)


class _Fork:
    """What the tests use of a Popen."""

    def __init__(self, arguments, *place):
        self.args = [*MILENA, *arguments]
        self._process = _context.Process(target=_run, args=(arguments, *place), daemon=True)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("milena", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

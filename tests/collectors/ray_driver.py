"""Run a module's tests in one process of their own, as its `__main__`, connected to a loopback cluster.

The process that runs pytest cannot do that itself: it has imported Ray with the wrong settings.
"""

import faulthandler
import multiprocessing
import subprocess
import sys
import traceback
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from tutorials import loopback


def on_cluster(test):
    """Have the `driver` fixture run `test(nodes, directory)`."""
    if test.__module__ == "__main__":
        return test

    def ask(driver, tmp_path):
        driver.send((test.__name__, tmp_path))
        if failure := driver.recv():
            pytest.fail(failure, pytrace=False)

    return ask


@contextmanager
def running(module):
    ours, theirs = multiprocessing.Pipe()
    with loopback.environment() as variables:
        command, root = [sys.executable, "-m", module, str(theirs.fileno())], Path(__file__).parents[2]
        process = subprocess.Popen(command, env=variables, cwd=root, pass_fds=[theirs.fileno()])
        theirs.close()
        try:
            yield ours
            ours.send(None)
            assert process.wait(60) == 0
        finally:
            process.kill()  # Ray's own processes end with it.
            process.wait()


def serve(tests):
    pipe = Connection(int(sys.argv[1]))
    with loopback.cluster() as nodes:
        for name, directory in iter(pipe.recv, None):
            faulthandler.dump_traceback_later(120, exit=True)
            try:
                tests[name](nodes, directory)
                pipe.send(None)
            except (Exception, pytest.fail.Exception):
                pipe.send(traceback.format_exc())
            faulthandler.cancel_dump_traceback_later()

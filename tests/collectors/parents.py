"""Scripts that run as programs of their own, and threads that act when an env is at its gate."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from tests.collectors.world import until

ROOT = Path(__file__).parents[2]
HEAD = """
import multiprocessing, os, resource, signal, sys, time
import psutil, torch
from tests.collectors.world import *
from torchrl_ext import *

def main():
"""


def script(body, directory, **environment):
    """Run `body` in a session of its own, so that it can signal its group and change its limits."""
    path = directory / "script.py"
    path.write_text(f"{HEAD}{textwrap.indent(textwrap.dedent(body), '    ')}\nif __name__ == '__main__':\n    main()\n")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    result = subprocess.run(
        [sys.executable, path], capture_output=True, text=True, env=environment, start_new_session=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


def when_reached(gate, action):
    thread = threading.Thread(target=lambda: (until(Path(f"{gate}.reached").exists), action()))
    thread.start()
    return thread

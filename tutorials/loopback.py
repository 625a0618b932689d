"""A Ray cluster of several nodes on this machine, which talks over the loopback interface alone.

Left to itself, a Ray head asks cloud metadata servers where it runs, finds its own address by way of a public DNS
server, and may post a usage report. The settings that prevent this are read when Ray is imported, and TorchRL
imports it, so the program that uses the cluster has to be started with them.
"""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

_MARK = "TORCHRL_EXT_LOOPBACK"
_NODE = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "num_gpus": 0, "object_store_memory": 300 << 20}
_NOTICE_DEATHS_SOON = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}  # Ray's own take 15 s.


class _Discard(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response_only(200)
        self.end_headers()


@contextmanager
def environment():
    """The environment variables for a process that will call `cluster`."""
    # Ray puts sockets in this directory, and their paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        HTTPServer(("127.0.0.1", 0), _Discard) as reports,
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # With this file, Ray looks for no cloud.
        inherited = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS" and not k.lower().endswith("_proxy")}
        threading.Thread(target=reports.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield {
                "XDG_CACHE_HOME": str(Path.home() / ".cache"),
                "PYTHONUSERBASE": str(Path.home() / ".local"),
                **inherited,
                _MARK: "1",
                "HOME": home,
                "RAY_TMPDIR": home,
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes the node's address loopback, on Linux too.
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{reports.server_port}",  # It still posts once.
            }
        finally:
            reports.shutdown()


def add_node(nodes, name, cpus=2):
    """Each node has 100 of a resource with its name, by which actors can be placed on it."""
    head = {} if nodes.head_node else {"_system_config": _NOTICE_DEATHS_SOON}
    return nodes.add_node(num_cpus=cpus, resources={"TPU": 0, name: 100}, **_NODE, **head)


@contextmanager
def cluster(names=("head", "other"), cpus=2, **init_options):
    """Start the nodes and connect to them. Yields a `ray.cluster_utils.Cluster`.

    A program that was not started in `environment()` is run again in it, from its beginning.
    """
    if _MARK not in os.environ:
        with environment() as variables, subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=variables) as again:
            sys.exit(again.wait())

    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    try:
        for name in names:
            add_node(nodes, name, cpus)
        ray.init(address=nodes.address, logging_level="warning", **init_options)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()

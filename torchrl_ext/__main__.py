"""`python -m torchrl_ext inspect PATH`: what a replay directory holds, and whether it is sound."""

from __future__ import annotations

import argparse
import sys

import numpy as np

from torchrl_ext.batch import DONE_NAMES
from torchrl_ext.replay.ingest import episode_ends
from torchrl_ext.replay.settings import show
from torchrl_ext.replay.storage import SequenceStorage

_STORED_AS = {
    "records": "every step",
    "step": "every step",
    "stack": "deduplicated",
    "state": "at window starts",
}


def inspect(path: str) -> list[str]:
    """Print a description of the replay in `path`, and return what is damaged."""
    storage = SequenceStorage.open(path)
    manifest, counters = storage.directory.manifest, storage.directory.counters
    lines = [f"path      {storage.path}", f"format    version {manifest['format_version']}"]
    lines.append("window    " + ", ".join(f"{k}={v}" for k, v in manifest.get("window", {}).items()))
    with storage.locked() as log:
        slots = np.arange(counters.tail, counters.head) % storage.max_size
        size = sum(file.stat().st_size for file in storage.path.iterdir())
        lines.append(f"steps     {len(slots)} held of {storage.max_size}, {storage.write_count} written")
        ended = sequences = 0
        if log is not None and len(slots):
            last = slots[log.next[slots] == slots]
            flags = {key: column[last] for key, column in log.columns.items() if key[-1] in DONE_NAMES}
            ended, sequences = int(episode_ends(flags, len(last)).sum()), len(last)
        lines.append(f"episodes  {sequences} ({ended} ended, {sequences - ended} unfinished)")
        lines.append(f"bytes     {size} ({size / storage.max_size:.1f} per step of capacity)")
        lines.append("keys" if log else "keys      none yet")
        for entry in log.layout["keys"] if log else ():
            stored = _STORED_AS[entry["array"].partition(".")[0]]
            lines.append(f"  {show(tuple(entry['key'])):36} {entry['dtype']:9} {entry['shape']!s:14} {stored}")
        faults = log.faults() if log else []
    print(*lines, f"health    {'damaged: ' + ', '.join(faults) if faults else 'ok'}", sep="\n")
    return faults


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torchrl_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("inspect", help="describe a replay directory and check it").add_argument("path")
    try:
        return 1 if inspect(parser.parse_args(argv).path) else 0
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())

"""`python -m torchrl_ext inspect PATH`: what a replay directory holds, and whether it is sound."""

from __future__ import annotations

import argparse
import sys

import numpy as np

from torchrl_ext.batch import DONE_NAMES, episode_ends
from torchrl_ext.replay.settings import show
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.store.directory import locked

_STORED_AS = {"records": "every step", "step": "every step", "stack": "deduplicated", "state": "at window starts"}


@locked
def describe(storage: SequenceStorage) -> tuple[list[str], list[str]]:
    """Lines that describe the replay, and what is damaged."""
    log, manifest, counters = storage.sound_log(), storage.directory.manifest, storage.directory.counters
    slots = np.arange(counters.tail, counters.head) % storage.max_size
    size = sum(file.stat().st_size for file in storage.path.iterdir())
    ended = sequences = 0
    if log is not None and len(slots):
        last = slots[log.next[slots] == slots]
        flags = {key: column[last] for key, column in log.columns.items() if key[-1] in DONE_NAMES}
        ended, sequences = int(episode_ends(flags, last.shape).sum()), len(last)
    lines = [
        f"path      {storage.path}",
        f"format    version {manifest['format_version']}",
        "window    " + ", ".join(f"{k}={v}" for k, v in manifest.get("window", {}).items()),
        f"steps     {len(slots)} held of {storage.max_size}, {storage.write_count} written",
        f"episodes  {sequences} ({ended} ended, {sequences - ended} unfinished)",
        f"bytes     {size} ({size / storage.max_size:.1f} per step of capacity)",
    ]
    if log is None:
        return [*lines, "keys      none yet"], []
    lines.append("keys")
    for entry in log.layout["keys"]:
        stored = _STORED_AS[entry["array"].partition(".")[0]]
        lines.append(f"  {show(tuple(entry['key'])):36} {entry['dtype']:9} {entry['shape']!s:14} {stored}")
    return lines, log.faults()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torchrl_ext")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("inspect", help="describe a replay directory and check it").add_argument("path")
    try:
        lines, faults = describe(SequenceStorage.open(parser.parse_args(argv).path))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(*lines, f"health    {'damaged: ' + ', '.join(faults) if faults else 'ok'}", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m torchrl_ext inspect PATH`: what a replay directory holds, and whether it is sound."""

from __future__ import annotations

import argparse
import os
import sys
from copy import deepcopy

from torchrl_ext.batch import DONE_NAMES, episode_ends
from torchrl_ext.replay.ingest import with_next_flags
from torchrl_ext.replay.settings import show
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.store.directory import locked
from torchrl_ext.replay.store.recovery import faults

_STORED_AS = {"records": "every step", "step": "every step", "stack": "deduplicated", "state": "at window starts"}


@locked
def _describe(storage: SequenceStorage) -> tuple[list[str], list[str]]:
    """Lines that describe the replay, and what is damaged."""
    log, manifest = storage.mapped_log(), storage.directory.manifest
    size = sum(file.stat().st_size for file in storage.path.iterdir())
    ended = episodes = 0
    if log is not None and len(ids := log.held()):
        marks = log.marks[slots := ids % log.size]
        flags = {key: column[slots] for key, column in log.columns.items() if key[-1] in DONE_NAMES}
        ended = int(episode_ends(with_next_flags(flags), slots.shape).sum())
        episodes = int(((marks["begins"] > 0) | (marks["back"] == 0) | ~log.holds(ids - marks["back"])).sum())
    lines = [
        "window    " + ", ".join(f"{k}={v}" for k, v in manifest.get("window", {}).items() if v is not None),
        f"steps     {len(storage)} held of {storage.max_size}, {storage.write_count} written",
        f"episodes  {episodes} ({ended} ended, {episodes - ended} unfinished)",
        f"bytes     {size} ({size / storage.max_size:.1f} per step of capacity)",
    ]
    if "dropped" in manifest:
        lines.append(f"dropped   {manifest['dropped']} damaged steps, when it was opened or loaded")
    if log is None:
        return [*lines, "keys      none yet"], []
    lines.append("keys")
    for entry in log.layout["keys"]:
        stored = _STORED_AS[entry["array"].partition(".")[0]]
        lines.append(f"  {show(tuple(entry['key'])):36} {entry['dtype']:9} {entry['shape']!s:14} {stored}")
    return lines, faults(log)


def inspect(path: str | os.PathLike[str]) -> list[str]:
    """Print a description of the replay in `path`, and return what is damaged. Its steps are left as they are."""
    storage = SequenceStorage.unverified(path)
    version = storage.directory.manifest["format_version"]
    lines, damage = _describe(deepcopy(storage) if version == 1 else storage)
    print(f"path      {storage.path}", f"format    version {version}{', without checksums' * (version == 1)}", sep="\n")
    print(*lines, f"health    {'damaged: ' + ', '.join(damage) if damage else 'ok'}", sep="\n")
    return damage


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

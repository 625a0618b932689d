"""Which arrays a replay needs for its keys, and where they lie in its files. The manifest holds the result."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import Key, is_blank_in_bubble
from torchrl_ext.replay.ingest import Schema, Steps, twins
from torchrl_ext.replay.settings import Window, root_key, show
from torchrl_ext.replay.store.directory import DATA
from torchrl_ext.replay.store.pools import stack_axis
from torchrl_ext.replay.store.priorities import level_sizes

RECORD_FIELD_BYTES = (1, 2, 4, 8, 16)  # such keys share one record a step, and so their cache misses
LEAST_POOLED_BYTES = 128  # a smaller observation is stored twice: that is faster
SPARE_FRAMES, SPARE_STATES = 1 / 20, 1 / 64  # per step, for what each new sequence needs
LEAST_SPARE_BYTES = 32  # per step: small frames and states get more room

Shapes = dict[str, tuple[Any, ...]]  # for each array, its dtype and then its shape

# What a step was written with. Links, sums and the pools' users can all be worked out from these.
MARK = np.dtype(
    [
        ("back", "i4"),  # the step that it comes after has an id so much lower; 0 if there is none
        ("begins", "u1"),  # an episode
        ("opens", "u1"),  # a learning part
        ("upgraded", "u2"),  # from format 1, in which episodes do not link to earlier ones
        ("id", "i8"),  # -1 where a step was dropped
        ("checksum", "i8"),
    ]
)


def plan_layout(steps: Steps, settings: dict[str, Any], window: Window) -> dict[str, Any]:
    """The layout for data like `steps`."""
    schema, arrays, size = steps.schema, steps.arrays, settings["max_size"]
    state_keys = {tuple(key) for key in settings["state_keys"]}
    stacked = {_as_written(tuple(key), schema): frames for key, frames in settings["frame_stack"]}
    for option, named in (("state_keys", state_keys), ("frame_stack", stacked)):
        for key in named:
            if key not in schema or is_blank_in_bubble(key):
                known = ", ".join(show(k) for k in schema if k[0] != "next" and not is_blank_in_bubble(k))
                raise ValueError(f"{option} names {show(key)}, which is not among the data's keys: {known}")
    nbytes = {key: arrays[key][0].nbytes for key in sorted(schema)}
    shapes: Shapes = {"prev": (np.int64, size), "next": (np.int64, size)}
    shapes |= {f"weights.{level}": (np.float64, length) for level, length in enumerate(level_sizes(size))}
    places: dict[Key, dict[str, Any]] = {}

    def add_pool(name: str, rows: int, refs: int) -> None:
        shapes[f"{name}.refs"] = np.int32, size, refs
        shapes[f"{name}.rows"] = np.int64, rows + 1, 2
        shapes[f"{name}.cursor"] = np.int64, 1

    def add_columns(prefix: str, keys: list[Key], rows: int) -> None:
        for i, key in enumerate(keys):
            shapes[f"{prefix}.{i}"] = arrays[key].dtype, rows, *schema[key][1]
            places[key] = {"array": f"{prefix}.{i}"}

    observations, stacks = twins(schema, state_keys), []
    large = {key: 1 for key in observations if nbytes[key] >= LEAST_POOLED_BYTES}
    for i, (key, frames) in enumerate(sorted((large | stacked).items())):
        name, array, keys = f"stack.{i}", arrays[key], [key, ("next", *key)] if key in observations else [key]
        pair = (array, arrays[keys[1]]) if key in observations else (array[:-1], array[1:])
        stacks.append({"array": name, "frames": frames, "axis": stack_axis(key, *pair, frames)})
        spare = max(SPARE_FRAMES, min(LEAST_SPARE_BYTES * frames / nbytes[key], 2 * frames - 1, 6))
        add_pool(name, rows := size + max(int(size * spare), 16 * frames), 2 * frames)
        shapes |= {f"{name}.flags": (np.uint8, size), name: (array.dtype, rows, array[0].size // frames)}
        places |= {key: {"array": name} for key in keys}

    if keys := [key for key in nbytes if key not in places and root_key(key) in state_keys]:
        kept = (2 if window.burn_in % window.stride else 1) / window.stride
        spare = max(SPARE_STATES, LEAST_SPARE_BYTES / max(sum(nbytes[key] for key in keys), 1))
        add_pool("state", rows := min(size, int(size * kept) + max(int(size * spare), 16)), 1)
        add_columns("state", keys, rows)

    offset = 0
    for key in sorted(nbytes, key=lambda key: -nbytes[key]):  # largest first keeps each aligned
        if key not in places and nbytes[key] in RECORD_FIELD_BYTES:
            places[key] = {"array": "records", "offset": offset}
            offset += nbytes[key]
    shapes["records"] = np.uint8, size, -(-offset // 8) * 8
    add_columns("step", [key for key in nbytes if key not in places], size)

    described = [
        {"key": key, "dtype": str(dtype).removeprefix("torch."), "shape": shape, **places[key]}
        for key, (dtype, shape) in sorted(schema.items())
    ]
    groups = [{"key": key, "shape": shape} for key, shape in sorted(steps.groups.items())]
    return {"keys": described, "groups": groups, "stacks": stacks, **place(shapes)}


def _as_written(key: Key, schema: Schema) -> Key:
    return ("next", *key) if key not in schema and ("next", *key) in schema else key


def pool_of(name: str) -> str | None:
    """The pool that an array grows with. Such an array has a file to itself."""
    found = re.fullmatch(r"(stack\.\d+)(\.rows)?|(state)\.(\d+|rows)", name)
    return found and (found[1] or found[3])


def place(shapes: Shapes) -> dict[str, Any]:
    """A layout's entries for arrays of these dtypes and shapes, and for the bookkeeping that they need."""
    size, arrays, ends = shapes["prev"][1], {}, {DATA: 0}
    shapes = {**shapes, "weights.negated": (np.float64, size), "marks": (np.uint8, size, MARK.itemsize)}
    for name, (dtype, *shape) in sorted(shapes.items(), key=lambda item: item[0].startswith(("records", "step."))):
        file = f"{name}.bin" if pool_of(name) else DATA
        arrays[name] = {"dtype": np.dtype(dtype).str, "shape": shape, "file": file, "offset": ends.get(file, 0)}
        end = ends.get(file, 0) + math.prod(shape) * np.dtype(dtype).itemsize
        ends[file] = -(-end // 64) * 64 if file == DATA else max(end, 1)
    return {"arrays": arrays, "files": ends}


def schema_of(layout: dict[str, Any]) -> Schema:
    return {tuple(k["key"]): (getattr(torch, k["dtype"]), tuple(k["shape"])) for k in layout["keys"]}


def map_arrays(layout: dict[str, Any], map_file: Callable[[str, int, int], Any]) -> dict[str, np.ndarray]:
    """`map_file(name, size, least)` maps a file of `size` bytes or more, of which no step is left below `least`."""
    last = max(entry["offset"] for entry in layout["arrays"].values())
    files = {name: map_file(name, size, last if name == DATA else 0) for name, size in layout["files"].items()}
    arrays = {}
    for name, entry in layout["arrays"].items():
        file, (rows, *shape) = files[entry["file"]], entry["shape"]
        if pool_of(name):
            rows = len(file) // row_bytes(entry) if row_bytes(entry) else 2**31
        arrays[name] = np.ndarray((rows, *shape), entry["dtype"], file, entry["offset"])
    return arrays


def row_bytes(entry: dict[str, Any]) -> int:
    return math.prod(entry["shape"][1:]) * np.dtype(entry["dtype"]).itemsize


def files_for(layout: dict[str, Any], pool: str, rows: int) -> dict[str, int]:
    """The sizes of a pool's files, if it is to have this many rows."""
    entries = {name: entry for name, entry in layout["arrays"].items() if pool_of(name) == pool}
    return {entry["file"]: (rows + name.endswith(".rows")) * row_bytes(entry) for name, entry in entries.items()}

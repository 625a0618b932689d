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
    state_keys = {tuple(key) for key in settings["state_keys"]}
    stacked = {_as_written(tuple(key), steps.schema): frames for key, frames in settings["frame_stack"]}
    for option, keys in (("state_keys", state_keys), ("frame_stack", stacked)):
        for key in keys:
            if key not in steps.schema or is_blank_in_bubble(key):
                known = ", ".join(show(k) for k in steps.schema if k[0] != "next" and not is_blank_in_bubble(k))
                raise ValueError(f"{option} names {show(key)}, which is not among the data's keys: {known}")
    plan = _Plan(steps, settings["max_size"])
    observations = twins(steps.schema, state_keys)
    large = {key: 1 for key in observations if plan.bytes[key] >= LEAST_POOLED_BYTES}
    for key, frames in sorted((large | stacked).items()):
        plan.add_stack([key, ("next", *key)] if key in observations else [key], frames)
    if state_keys:
        plan.add_states([key for key in plan.unplaced() if root_key(key) in state_keys], window)
    plan.add_records([key for key in plan.unplaced() if plan.bytes[key] in RECORD_FIELD_BYTES])
    plan.add_columns("step", plan.unplaced(), plan.size)
    return plan.as_json()


def _as_written(key: Key, schema: Schema) -> Key:
    return ("next", *key) if key not in schema and ("next", *key) in schema else key


def pool_of(name: str) -> str | None:
    """The pool that an array grows with. Such an array has a file to itself."""
    found = re.fullmatch(r"(stack\.\d+)(\.rows)?|(state)\.(\d+|rows)", name)
    return found and (found[1] or found[3])


def place(shapes: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """A layout's entries for arrays of these dtypes and shapes, and for the bookkeeping that they need."""
    size, arrays, ends = shapes["prev"][1], {}, {DATA: 0}
    shapes = {**shapes, "weights.negated": (np.float64, size), "marks": (np.uint8, size, MARK.itemsize)}
    for name, (dtype, *shape) in sorted(shapes.items(), key=lambda item: item[0].startswith(("records", "step."))):
        file = f"{name}.bin" if pool_of(name) else DATA
        arrays[name] = {"dtype": np.dtype(dtype).str, "shape": shape, "file": file, "offset": ends.get(file, 0)}
        end = ends.get(file, 0) + math.prod(shape) * np.dtype(dtype).itemsize
        ends[file] = -(-end // 64) * 64 if file == DATA else max(end, 1)
    return {"arrays": arrays, "files": ends}


class _Plan:
    def __init__(self, steps: Steps, size: int) -> None:
        self.steps, self.size = steps, size
        self.bytes = {key: steps.arrays[key][0].nbytes for key in steps.schema}
        self.places: dict[Key, dict[str, Any]] = {}
        self.stacks: list[dict[str, Any]] = []
        self.shapes: dict[str, tuple[Any, ...]] = {}
        self.add_array("prev", np.int64, size)
        self.add_array("next", np.int64, size)
        for level, length in enumerate(level_sizes(size)):
            self.add_array(f"weights.{level}", np.float64, length)

    def unplaced(self) -> list[Key]:
        return sorted(self.bytes.keys() - self.places.keys())

    def add_array(self, name: str, dtype: Any, *shape: int) -> None:
        self.shapes[name] = (dtype, *shape)

    def add_columns(self, prefix: str, keys: list[Key], slots: int) -> None:
        for i, key in enumerate(keys):
            self.add_array(f"{prefix}.{i}", self.steps.arrays[key].dtype, slots, *self.steps.schema[key][1])
            self.places[key] = {"array": f"{prefix}.{i}"}

    def add_records(self, keys: list[Key]) -> None:
        offset = 0
        for key in sorted(keys, key=lambda key: -self.bytes[key]):  # largest first keeps each aligned
            self.places[key] = {"array": "records", "offset": offset}
            offset += self.bytes[key]
        self.add_array("records", np.uint8, self.size, -(-offset // 8) * 8)

    def add_pool(self, name: str, slots: int, refs: int) -> None:
        self.add_array(f"{name}.refs", np.int32, self.size, refs)
        self.add_array(f"{name}.rows", np.int64, slots + 1, 2)
        self.add_array(f"{name}.cursor", np.int64, 1)

    def add_stack(self, keys: list[Key], frames: int) -> None:
        name, array = f"stack.{len(self.stacks)}", self.steps.arrays[keys[0]]
        pair = (array, self.steps.arrays[keys[1]]) if len(keys) == 2 else (array[:-1], array[1:])
        self.stacks.append({"array": name, "frames": frames, "axis": stack_axis(keys[0], *pair, frames)})
        spare = max(SPARE_FRAMES, min(LEAST_SPARE_BYTES * frames / self.bytes[keys[0]], 2 * frames - 1, 6))
        slots = self.size + max(int(self.size * spare), 16 * frames)
        self.add_pool(name, slots, 2 * frames)
        self.add_array(f"{name}.flags", np.uint8, self.size)
        self.add_array(name, array.dtype, slots, array[0].size // frames)
        self.places |= {key: {"array": name} for key in keys}

    def add_states(self, keys: list[Key], window: Window) -> None:
        kept = (2 if window.burn_in % window.stride else 1) / window.stride
        spare = max(SPARE_STATES, LEAST_SPARE_BYTES / max(sum(self.bytes[key] for key in keys), 1))
        slots = min(self.size, int(self.size * kept) + max(int(self.size * spare), 16))
        self.add_pool("state", slots, 1)
        self.add_columns("state", keys, slots)

    def as_json(self) -> dict[str, Any]:
        keys = [
            {"key": key, "dtype": str(dtype).removeprefix("torch."), "shape": shape, **self.places[key]}
            for key, (dtype, shape) in sorted(self.steps.schema.items())
        ]
        groups = [{"key": key, "shape": shape} for key, shape in sorted(self.steps.groups.items())]
        return {"keys": keys, "groups": groups, "stacks": self.stacks, **place(self.shapes)}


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

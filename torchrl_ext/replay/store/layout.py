"""Which arrays a replay needs for its keys, and where they lie in data.bin. The manifest holds the result."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import Key, is_blank_in_bubble
from torchrl_ext.replay.ingest import Schema, Steps, twins
from torchrl_ext.replay.settings import Window, root_key, show
from torchrl_ext.replay.store.pools import stack_axis
from torchrl_ext.replay.store.priorities import level_sizes

RECORD_FIELD_BYTES = (1, 2, 4, 8, 16)  # such keys share one record a step, and so their cache misses
LEAST_POOLED_BYTES = 128  # a smaller observation is stored twice: that is faster, and never costs capacity
SPARE_FRAMES, SPARE_STATES = 1 / 20, 1 / 64  # per step, for what each new sequence needs
LEAST_SPARE_BYTES = 32  # per step: small frames and states get more room


def plan_layout(steps: Steps, settings: dict[str, Any], window: Window) -> dict[str, Any]:
    """The layout for data like `steps`."""
    state_keys = {tuple(key) for key in settings["state_keys"]}
    stacked = {tuple(key): frames for key, frames in settings["frame_stack"]}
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


class _Plan:
    def __init__(self, steps: Steps, size: int) -> None:
        self.steps, self.size = steps, size
        self.bytes = {key: array[0].nbytes for key, array in steps.arrays.items()}
        self.places: dict[Key, dict[str, Any]] = {}
        self.stacks: list[dict[str, Any]] = []
        self.arrays: dict[str, dict[str, Any]] = {}
        self.end = 0
        self.add_array("prev", np.int64, size)
        self.add_array("next", np.int64, size)
        for level, length in enumerate(level_sizes(size)):
            self.add_array(f"weights.{level}", np.float64, length)

    def unplaced(self) -> list[Key]:
        return sorted(self.bytes.keys() - self.places.keys())

    def add_array(self, name: str, dtype: Any, *shape: int) -> None:
        self.arrays[name] = {"dtype": np.dtype(dtype).str, "shape": shape, "offset": self.end}
        self.end += -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64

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
        self.add_array(f"{name}.users", np.int64, slots + 1)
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
        return {
            "keys": keys,
            "groups": groups,
            "stacks": self.stacks,
            "arrays": self.arrays,
            "bytes": self.end,
        }


def schema_of(layout: dict[str, Any]) -> Schema:
    return {tuple(k["key"]): (getattr(torch, k["dtype"]), tuple(k["shape"])) for k in layout["keys"]}


def map_arrays(layout: dict[str, Any], data: mmap.mmap) -> dict[str, np.ndarray]:
    return {
        name: np.ndarray(entry["shape"], entry["dtype"], buffer=data, offset=entry["offset"])
        for name, entry in layout["arrays"].items()
    }

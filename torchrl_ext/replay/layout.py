"""Which arrays a replay needs for its keys, and where they lie in data.bin. The result goes in the manifest."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import Key, is_blank_in_bubble
from torchrl_ext.replay.chunk import Schema, Steps, twins
from torchrl_ext.replay.pools import stack_axis
from torchrl_ext.replay.priorities import level_sizes
from torchrl_ext.replay.settings import Window, root_key, show

LEAST_POOLED_BYTES = 128  # a smaller observation is stored twice: that is faster, and never costs capacity
SPARE_FRAMES, SPARE_STATES = 1 / 20, 1 / 64  # per step, for what each new sequence needs
LEAST_SPARE_BYTES = 32  # per step: small frames and states get more room


def plan_layout(steps: Steps, settings: dict[str, Any], window: Window) -> dict[str, Any]:
    """The layout for data like `steps`."""
    size, schema = settings["max_size"], steps.schema
    state_keys = {tuple(key) for key in settings["state_keys"]}
    stacked = {tuple(key): frames for key, frames in settings["frame_stack"]}
    for option, keys in (("state_keys", state_keys), ("frame_stack", stacked)):
        for key in keys:
            if key not in schema or is_blank_in_bubble(key):
                known = ", ".join(show(k) for k in schema if k[0] != "next" and not is_blank_in_bubble(k))
                raise ValueError(f"{option} names {show(key)}, which is not among the data's keys: {known}")
    observations = twins(schema, state_keys)
    step_bytes = {key: array[0].nbytes for key, array in steps.arrays.items()}
    stacked = {key: 1 for key in observations if step_bytes[key] >= LEAST_POOLED_BYTES} | stacked
    arrays: dict[str, tuple[Any, tuple[int, ...]]] = {name: (np.int64, (size,)) for name in ("prev", "next")}
    arrays |= {f"weights.{i}": (np.float64, (n,)) for i, n in enumerate(level_sizes(size))}
    home: dict[Key, str] = {}

    def add_pool(name: str, slots: int, width: int) -> None:
        arrays[f"{name}.refs"] = (np.int32, (size, width))
        arrays[f"{name}.users"] = (np.int64, (slots + 1,))
        arrays[f"{name}.cursor"] = (np.int64, (1,))

    stacks = []
    for key, frames in stacked.items():
        name, array = f"stack.{len(stacks)}", steps.arrays[key]
        sides = [key, ("next", *key)] if key in observations else [key]
        pair = (array, steps.arrays[sides[1]]) if key in observations else (array[:-1], array[1:])
        axis = stack_axis(key, *pair, frames)
        spare = max(SPARE_FRAMES, min(LEAST_SPARE_BYTES * frames / step_bytes[key], 2 * frames - 1, 6))
        slots = size + max(int(size * spare), 16 * frames)
        add_pool(name, slots, 2 * frames)
        arrays[f"{name}.flags"] = (np.uint8, (size,))
        arrays[name] = (array.dtype, (slots, array[0].size // frames))
        home |= dict.fromkeys(sides, name)
        stacks.append({"array": name, "key": key, "frames": frames, "axis": axis})

    states = [key for key in schema if root_key(key) in state_keys]
    if states:
        spare = max(SPARE_STATES, LEAST_SPARE_BYTES / max(sum(step_bytes[key] for key in states), 1))
        kept = (2 if window.burn_in % window.stride else 1) / window.stride
        slots = min(size, int(size * kept) + max(int(size * spare), 16))
        add_pool("state", slots, 1)
    for i, (key, array) in enumerate(steps.arrays.items()):
        if key not in home:
            home[key] = f"state.{i}" if key in states else f"step.{i}"
            arrays[home[key]] = (array.dtype, (slots if key in states else size, *array.shape[1:]))

    table, offset = {}, 0
    for name, (dtype, shape) in arrays.items():
        table[name] = {"dtype": np.dtype(dtype).str, "shape": shape, "offset": offset}
        offset += -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
    return {
        "keys": [
            {"key": key, "dtype": str(dtype).removeprefix("torch."), "shape": shape, "array": home[key]}
            for key, (dtype, shape) in schema.items()
        ],
        "groups": [{"key": key, "shape": shape} for key, shape in steps.groups.items()],
        "stacks": stacks,
        "arrays": table,
        "bytes": offset,
    }


def schema_of(layout: dict[str, Any]) -> Schema:
    return {tuple(k["key"]): (getattr(torch, k["dtype"]), tuple(k["shape"])) for k in layout["keys"]}


def map_arrays(layout: dict[str, Any], data: mmap.mmap) -> dict[str, np.ndarray]:
    return {
        name: np.ndarray(entry["shape"], entry["dtype"], buffer=data, offset=entry["offset"])
        for name, entry in layout["arrays"].items()
    }

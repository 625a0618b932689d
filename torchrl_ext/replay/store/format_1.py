"""Reading what the first release stored. It had no marks or checksums, and all its arrays lay in data.bin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_ext.replay.store.directory import DATA, Directory
from torchrl_ext.replay.store.layout import MARK, place, pool_of


def read_arrays(directory: Directory) -> dict[str, np.ndarray]:
    """Views of the arrays, as far as they have been used."""
    layout = directory.manifest["layout"]
    data = directory.map(DATA, layout["bytes"], layout["bytes"])
    arrays = {name: np.ndarray(a["shape"], a["dtype"], data, a["offset"]) for name, a in layout["arrays"].items()}
    used = {name: arrays.get(f"{pool_of(name)}.cursor", [directory.counters.head])[0] for name in arrays}
    return {name: array[: used[name]] for name, array in arrays.items() if not name.endswith(".users")}


def upgrade(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A copy's layout and arrays in format 2, less the checksums."""
    old, counters, size = header["layout"], header["counters"], header["storage"]["max_size"]
    shapes, arrays = {}, dict(arrays)
    for name, entry in old["arrays"].items():
        if name.endswith(".users"):
            name, entry = name.replace(".users", ".rows"), {**entry, "shape": [*entry["shape"], 2]}
            arrays[name] = np.zeros((0, 2), np.int64)
        shapes[name] = (entry["dtype"], *entry["shape"])
    ids = np.arange(counters["tail"], counters["head"])
    slots, marks = ids % size, np.zeros(len(arrays["prev"]), MARK)
    back = (slots - arrays["prev"][slots]) % size
    back[ids - back < counters["tail"]] = 0
    marks["id"], marks["upgraded"] = -1, 1
    marks["id"][slots], marks["back"][slots], marks["begins"][slots] = ids, back, back == 0
    marks["opens"][slots] = arrays["weights.0"][slots] > 0
    arrays["marks"] = marks.view(np.uint8).reshape(len(marks), MARK.itemsize)
    arrays["weights.negated"] = -arrays["weights.0"][:size]
    return {name: old[name] for name in ("keys", "groups", "stacks")} | place(shapes), arrays

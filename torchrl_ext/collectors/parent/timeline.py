"""Draw when each worker stepped, reset and idled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from torchrl_ext.collectors.parent.row import RowSlot
from torchrl_ext.collectors.protocol.control import KEPT_SPANS, Phase

_COLOURS = {"stepping": "#2a78b5", "resetting": "#e8912d", "idle": "#dcdcdc"}


def plot(slots: Sequence[RowSlot], batches: Sequence[tuple[int, int]], ax: Any) -> Any:
    """`batches` holds when each began and ended. A worker steps wherever its log has no other span."""
    ax = ax or plt.subplots(figsize=(9, 1.4 + 0.3 * sum(len(slot.handles) for slot in slots)), layout="constrained")[1]
    handles = [(slot.index, copy, handle) for slot in slots for copy, handle in enumerate(slot.handles)]
    logs = [handle.control.spans(handle.now()) for _, _, handle in handles]
    start = max([batches[0][0], *(spans[0][1] for spans in logs if len(spans) >= KEPT_SPANS)])
    width = (batches[-1][1] - start) / 1e9
    for y, spans in enumerate(logs):
        born = max((spans[0][1] - start) / 1e9, 0) if spans and spans[0][0] == Phase.BUILD else 0
        ax.broken_barh([(born, width - born)], (y - 0.4, 0.8), color=_COLOURS["stepping"], linewidth=0)
        for name, resets in (("idle", False), ("resetting", True)):
            bars = [((a - start) / 1e9, (b - a) / 1e9) for phase, a, b in spans if (phase == Phase.RESET) == resets]
            ax.broken_barh(bars, (y - 0.4, 0.8), color=_COLOURS[name], linewidth=0)
    for _, end in batches[:-1]:
        ax.axvline((end - start) / 1e9, color="black", linewidth=0.5, alpha=0.5)
    ax.set_yticks(range(len(handles)), [f"spare {copy}" if copy else f"worker {i}" for i, copy, _ in handles])
    ax.set(xlim=(0, width), ylim=(len(handles) - 0.5, -0.5), xlabel="seconds (lines end batches)")
    handles = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    ax.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderpad=0)
    return ax.figure

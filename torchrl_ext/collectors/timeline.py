"""Draw when each worker stepped, reset and idled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.seat import Seat

_COLOURS = {"stepping": "#2a78b5", "resetting": "#e8912d", "idle": "#dcdcdc"}


def plot(seats: Sequence[Seat], batches: Sequence[tuple[int, int]], ax: Any) -> Any:
    """`batches` holds when each began and ended. A worker steps wherever its log has no other span."""
    ax = ax or plt.subplots(figsize=(9, 1.4 + 0.3 * sum(len(seat.links) for seat in seats)), layout="constrained")[1]
    links = [(seat.index, copy, link) for seat in seats for copy, link in enumerate(seat.links)]
    logs = [link.panel.spans(link.now()) for _, _, link in links]
    start = max([batches[0][0], *(spans[0][1] for spans in logs if len(spans) >= p.KEPT_SPANS)])
    width = (batches[-1][1] - start) / 1e9
    for y, spans in enumerate(logs):
        born = max((spans[0][1] - start) / 1e9, 0) if spans and spans[0][0] == p.BUILD else 0
        ax.broken_barh([(born, width - born)], (y - 0.4, 0.8), color=_COLOURS["stepping"], linewidth=0)
        for name, resets in (("idle", False), ("resetting", True)):
            bars = [((a - start) / 1e9, (b - a) / 1e9) for phase, a, b in spans if (phase == p.RESET) == resets]
            ax.broken_barh(bars, (y - 0.4, 0.8), color=_COLOURS[name], linewidth=0)
    for _, end in batches[:-1]:
        ax.axvline((end - start) / 1e9, color="black", linewidth=0.5, alpha=0.5)
    ax.set_yticks(range(len(links)), [f"spare {copy}" if copy else f"worker {i}" for i, copy, _ in links])
    ax.set(xlim=(0, width), ylim=(len(links) - 0.5, -0.5), xlabel="seconds (lines end batches)")
    handles = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    ax.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderpad=0)
    return ax.figure

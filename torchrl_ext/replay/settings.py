"""What is fixed when a replay is created, checked once and kept in its manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrl_ext.batch import Key, as_key
from torchrl_ext.checks import real, whole

MAX_SIZE = 2**28  # keeps the slots of every pool within int32


@dataclass(frozen=True)
class Window:
    """The shape of a window, where windows start, and how their priorities are weighed."""

    length: int
    burn_in: int
    bootstrap: int
    stride: int
    alpha: float
    eta: float
    cross_episodes: bool = False
    gamma: float | None = None  # if set, a window is served as one transition with its rewards summed

    @classmethod
    def checked(
        cls, length: Any, burn_in: Any, bootstrap: Any, stride: Any, alpha: Any, eta: Any, cross_episodes: Any
    ) -> Window:
        if cross_episodes not in (False, True):
            raise TypeError(f"cross_episodes must be True or False, got {cross_episodes!r}")
        window = cls(
            whole("length", length, 1),
            whole("burn_in", burn_in, 0),
            whole("bootstrap", bootstrap, 0),
            1,
            real("alpha", alpha, 0),
            real("eta", eta, 0, 1),
            bool(cross_episodes),
        )
        window = replace(window, stride=window.default_stride if stride is None else whole("stride", stride, 1))
        if window.stride > window.length:
            raise ValueError(f"stride={stride} exceeds length={length}: some steps would never be learnt")
        return window

    @property
    def default_stride(self) -> int:
        """An episode's first step is in one learning part only, so no other step should be in more than two."""
        return 1 if self.cross_episodes else -(-self.length // 2)

    def accepts(self, stored: Window) -> bool:
        """Whether steps laid out for `stored` will do. The default stride gives way to theirs."""
        return stored == (replace(self, stride=stored.stride) if self.stride == self.default_stride else self)

    @property
    def columns(self) -> int:
        return self.burn_in + self.length + self.bootstrap


def root_key(key: Any) -> Key:
    """A key without its leading "next": naming either twin means both."""
    key = as_key(key)
    return key[1:] if len(key) > 1 and key[0] == "next" else key


def storage_settings(
    max_size: Any, frame_stack: Mapping[Any, int] | None, state_keys: str | Sequence[Any] | None
) -> dict[str, Any]:
    """The storage's arguments as the manifest holds them."""
    if not isinstance(frame_stack or {}, Mapping):
        raise TypeError(f'frame_stack maps keys to frame counts, like {{"pixels": 4}}; got {frame_stack!r}')
    stacks = {root_key(key): whole(f"frame_stack[{key!r}]", k, 1) for key, k in (frame_stack or {}).items()}
    states = {root_key(key) for key in ([state_keys] if isinstance(state_keys, str) else state_keys or ())}
    if both := states & stacks.keys():
        raise ValueError(f"{show(min(both))} is in both frame_stack and state_keys")
    return {
        "max_size": whole("max_size", max_size, 1, MAX_SIZE),
        "frame_stack": [[list(key), k] for key, k in sorted(stacks.items())],
        "state_keys": [list(key) for key in sorted(states)],
    }


def show(key: Key) -> str:
    """A key as the user writes it."""
    return repr(key[0] if len(key) == 1 else key)

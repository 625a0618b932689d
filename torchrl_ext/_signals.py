"""Hold the program's signal handlers back while a collector's state is half changed, or a replay is locked.

Python runs a handler between any two bytecodes of the main thread, and a handler may raise, or call the collector.
Inside `held()`, a signal is only noted. Its handler runs at the next `let_in()`, or when the block ends.
"""

from __future__ import annotations

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torchrl_ext._private import raw_signal

_PATIENCE_S = 2.0  # after which a signal interrupts users' code, and a second Ctrl-C anything
_NUMBERS = sorted(map(int, set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}))


@dataclass
class _Noted:
    handler: Callable[[int, FrameType | None], Any]
    frame: FrameType | None
    at: float = field(default_factory=time.monotonic)


@dataclass
class _MainThread:
    holds: bool = False
    in_users_code: bool = False
    alarm_is_callers: bool = False  # the timer was running before users' code began


noted: dict[int, _Noted] = {}  # the signals whose handlers have yet to run
_main = _MainThread()


class _StandIn:
    """One that is left installed, because an exception came while handlers were put back, gives way to its own."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler: Callable[..., Any] = handler.handler if isinstance(handler, _StandIn) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _main.holds and raw_signal.getsignal(number) is self:
            raw_signal.signal(number, self.handler)
        first = noted.get(number)
        overdue = first and time.monotonic() - first.at >= _PATIENCE_S
        own_timer = number == signal.SIGALRM and not _main.alarm_is_callers  # as an env sets around a call
        if not _main.holds or (overdue and number == signal.SIGINT) or (_main.in_users_code and (overdue or own_timer)):
            noted.pop(number, None)
            self.handler(number, frame)
        elif not first:
            noted[number] = _Noted(self.handler, frame)
            _thread.start_new_thread(_remind, (number, noted[number]))


def _remind(number: int, own: _Noted) -> None:
    """Send the signal again if an env or a hook has kept it waiting."""
    while noted.get(number) is own:
        time.sleep(0.1)
        if noted.get(number) is own and _main.in_users_code and time.monotonic() - own.at >= _PATIENCE_S:
            signal.pthread_kill(threading.main_thread().ident or 0, number)
            return


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def held() -> Iterator[None]:
    if _main.holds or not _on_main_thread():
        yield
        return
    get, put = raw_signal.getsignal, raw_signal.signal
    stand_ins = {number: _StandIn(handler) for number in _NUMBERS if callable(handler := get(number))}
    try:
        _main.holds = True
        for number, stand_in in stand_ins.items():
            put(number, stand_in)
        yield
    finally:
        _main.holds = _main.in_users_code = False
        try:
            for number, stand_in in stand_ins.items():
                if get(number) is stand_in:  # a handler may have installed another
                    put(number, stand_in.handler)
        finally:
            let_in()


def let_in() -> None:
    """Run the handlers of the signals that have come. The caller's state must be whole."""
    if not noted or not _on_main_thread():
        return
    for number in list(noted)[:1]:
        own = noted.pop(number, None)  # outside a block, a further signal may have taken it meanwhile
        try:
            if own:
                own.handler(number, own.frame)
        finally:
            let_in()


@contextmanager
def users_code() -> Iterator[None]:
    """Code that can take any time, and that the caller can recover from if it is interrupted."""
    if not _on_main_thread():
        yield
        return
    before = _main.in_users_code
    _main.alarm_is_callers = signal.getitimer(signal.ITIMER_REAL)[0] > 0
    _main.in_users_code = True
    try:
        yield
    finally:
        _main.in_users_code = before


def _forget() -> None:
    """A child that an env or a hook has forked never leaves the block."""
    _main.holds = _main.in_users_code = False
    noted.clear()


os.register_at_fork(after_in_child=_forget)

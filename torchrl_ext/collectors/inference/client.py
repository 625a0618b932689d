"""A worker's side of batched inference."""

from __future__ import annotations

import random
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torchrl.modules.utils import get_primers_from_module

from torchrl_ext._os import shared_file
from torchrl_ext.batch import Arrays, as_key
from torchrl_ext.collectors.inference.link import Form, Link, over
from torchrl_ext.collectors.policies.base import Policy
from torchrl_ext.collectors.policies.eager import env_keys
from torchrl_ext.collectors.protocol.control import ControlBlock
from torchrl_ext.collectors.protocol.messages import VERSION_KEYS, Failure, Request
from torchrl_ext.collectors.protocol.pickling import PolicyCopy
from torchrl_ext.collectors.step import Step

_BEAT_MS = 20


class Needs(torch.nn.Module):
    """Stands in for the policy in a worker, whose envs need its primers."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.in_keys = list(getattr(policy, "in_keys", ()))
        primer = get_primers_from_module(policy, warn=False, strict=False) if hasattr(policy, "apply") else None
        if primer is not None:
            self.make_tensordict_primer = lambda: primer


class Client:
    """Outlasts the inference process: it knocks at the `door` again, tells the next one all, and repeats its call."""

    def __init__(self, door: int, control: ControlBlock, serial: int) -> None:
        self._door, self._control = socket.socket(fileno=door), control
        self._serial = serial
        self._standing: dict[str, Request] = {}  # what a new inference process has to know
        self.link = self._connect()

    def _connect(self) -> Link:
        ours, theirs = socket.socketpair()
        files = shared_file("torchrl_ext-calls"), shared_file("torchrl_ext-notes")
        with theirs:
            socket.send_fds(self._door, [b"\0"], [theirs.fileno(), *files, self._control.fd])
        return Link(ours, *files)

    def join(self) -> Any:
        """What the worker has in the policy's place."""
        return self.ask("join", self._serial, standing=True)

    def retrying(self, attempt: Callable[..., Any], *args: Any) -> Any:
        with suppress(ConnectionError):
            return attempt(*args)
        while not self._control.closing:
            self.link.close()
            self.link = self._connect()
            with suppress(ConnectionError):
                for request in self._standing.values():
                    self._ask(request)
                return attempt(*args)
        raise SystemExit("the inference process has ended")

    def ask(self, method: str, *args: Any, standing: bool = False) -> Any:
        """Call a method of the inference process."""
        answer = self.retrying(self._ask, Request(method, args))
        if standing:
            self._standing[method] = Request(method, args)
        return answer

    def _ask(self, request: Request) -> Any:
        self.link.send(0, 0, request)
        poll = select.poll()
        poll.register(self.link.socket, select.POLLIN)
        while not poll.poll(_BEAT_MS):
            self._control.beat()  # it is for the inference process to time out, not for this one
        return self.answer()[1]

    def answer(self) -> tuple[int, Any]:
        _, version, note = self.link.receive()
        if isinstance(note, Failure):
            raise RuntimeError(f"{note.summary}\n\nIn the inference process:\n{note.traceback}")
        return version, note


class ServedPolicy(Policy):
    """Has the inference process act. `own` has the policy's `Needs`."""

    def __init__(self, own: PolicyCopy, step: Step, client: Client, rehearses: bool) -> None:
        super().__init__(own, step)
        self._client, self._rehearses = client, rehearses
        self._noise = random.Random()
        self._engine = "torch, batched"
        self._form: Form | None = None
        self._bound: tuple[int, Link] | None = None  # the step's moves and the link that the next three are for
        self._inputs: list[tuple[np.ndarray, np.ndarray]] = []  # each in the link's records, and in the step
        self._outputs: list[tuple[np.ndarray, np.ndarray]] = []
        self._objects: Arrays = {}

    def describe(self) -> str:
        return self._engine

    def restart(self, seed: int) -> None:
        self._noise.seed(seed)
        self._client.ask("seed", seed)
        self._client.ask("repeat_noise", standing=True)

    def inspect(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._client.ask("inspect", function, args)

    def set_exploration_type(self, mode: Any) -> None:
        super().set_exploration_type(mode)
        self._client.ask("set_exploration_type", mode, standing=True)

    def _rows(self) -> Arrays:
        """The step's arrays, with a first dimension also for one env."""
        return {key: array if self.step.shape else array[None] for key, array in self.step.arrays.items()}

    def act(self, at: Any) -> None:
        seed = self._noise.getrandbits(62)
        version = self._client.retrying(self._call, at, seed) if self._form else self._first_call(at, seed)
        for key in VERSION_KEYS:
            if key in self.step.arrays:
                self.step.arrays[key][...] = version

    def _first_call(self, at: Any, seed: int) -> int:
        """The inference process gets the step itself, and adds the policy's keys to it."""
        step, known = self.step, env_keys(self.step)
        given = over(step, {key: array[at] for key, array in self._rows().items()})
        acted, version, self._engine = self._client.ask("first_call", given, seed, self._rehearses)
        step.outputs, step.groups, step.classes = acted.outputs, acted.groups, acted.classes
        for key in acted.outputs:
            dtype, shape = acted.dtypes[key], acted.arrays[key].shape
            if key not in step.arrays or (step.dtypes[key], given.arrays[key].shape) != (dtype, shape):
                step.add(key, dtype, shape[len(acted.shape) :])
        rows = self._rows()
        for key in acted.outputs:
            rows[key][at] = acted.arrays[key]
        if not self._rehearses:
            used = {*step.outputs, *map(as_key, self.own.policy.in_keys)}
            template = over(step, {key: own.copy() for key, own in rows.items() if key[0] != "next" or key in used})
            self._form = Form(template, known, template.layout())
            self._client.ask("use_form", self._form, standing=True)
        return version

    def _bind(self, link: Link) -> None:
        assert self._form
        step, rows = self.step, self._rows()
        shared = self._form.layout.views(link.map_records(self._form))
        self._inputs = [(view, rows[key]) for key, view in shared.items()]
        self._outputs = [(shared[key], rows[key]) for key in step.outputs if key in shared]
        self._objects = {field.key: rows[field.key] for field in self._form.layout.objects}
        self._bound = step.moves, link

    def _call(self, at: Any, seed: int) -> int:
        link = self._client.link
        if self._bound != (self.step.moves, link):
            self._bind(link)
        rows = len(self._inputs[0][0]) if at is ... else int(np.count_nonzero(at))
        for shared, own in self._inputs:
            shared[:rows] = own[at]
        link.send(rows, seed, {key: own[at] for key, own in self._objects.items()} or None)
        version, note = self._client.answer()
        for shared, own in self._outputs:
            own[at] = shared[:rows]
        if note:
            self._engine, objects = note[0] or self._engine, note[1]
            for key, value in objects.items():
                self._objects[key][at] = value
        return version

"""What `help()` and editors show as the arguments of a replay's classes."""

from __future__ import annotations

import inspect


class ConstructorSignature:
    """A class's `__signature__`. Without it they show the `__call__` of TorchRL's metaclass, which names none."""

    def __get__(self, instance: object, owner: type[object]) -> inspect.Signature:
        signature = inspect.signature(owner.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

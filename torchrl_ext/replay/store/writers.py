"""Which writers are running, and how the others ended. This concerns one run, and is no part of a copy.

Each writer locks a numbered file, whose note counts once the lock is free. The note says from the start that the
writer has died, so that a death needs nobody to report it. `notes` and `forget_ended` need the directory's lock.
"""

from __future__ import annotations

import os
from contextlib import suppress
from io import FileIO
from typing import Any

from torchrl_ext.replay.store.directory import Directory, locked

_FILE = "writer.{}.lock"


def notes(directory: Directory, until_running: bool = False) -> list[str | None]:
    """For each writer of this run: None while it runs, and then what stopped it, which is "" if it finished."""
    found: list[str | None] = []
    with suppress(FileNotFoundError):
        while not (until_running and None in found):
            if directory.anyone_in(name := _FILE.format(len(found)), create=False):
                found.append(None)
            else:
                with directory.open_file(name) as file:
                    found.append(file.read().decode(errors="replace"))
    return found


def forget_ended(directory: Directory) -> int:
    """Clear the notes of those who have ended, and return the number of a file that is free."""
    running = [note is None for note in notes(directory)]
    for number in reversed(range(len(running))):
        if not any(running[number:]):
            directory.remove_file(_FILE.format(number))
        elif not running[number]:  # a gap would hide the files after it
            with directory.open_file(_FILE.format(number)) as file:
                file.truncate()
    return [*running, False].index(False)


@locked
def begin(owner: Any) -> tuple[str, FileIO]:
    directory = owner.directory
    name = _FILE.format(forget_ended(directory))
    with directory.open_file(name) as file:
        file.write(f"its process ({os.getpid()}) died".encode())
    return name, directory.join(name)


def end(directory: Directory, name: str, file: FileIO, note: str) -> None:
    if not file.closed:  # as it is in a forked child, which is not the writer
        with suppress(OSError):  # on a full disk, as much as fits
            file.truncate(file.write(note.encode(errors="replace")))
        directory.leave(name)

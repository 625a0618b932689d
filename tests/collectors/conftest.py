import signal

import pytest


@pytest.fixture
def handle():
    """Installs signal handlers for one test."""
    earlier = {}
    yield lambda number, handler: earlier.setdefault(number, signal.signal(number, handler))
    for number, handler in earlier.items():
        signal.signal(number, handler)

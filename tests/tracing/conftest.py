import pytest

from torchrl_ext.collectors.tracing import tracer


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    """For inline workers. Others take `init_fn=zoo.trace_soon`."""
    monkeypatch.setattr(tracer, "WARM_UP_CALLS", 3)

import pytest

from torchrl_ext.collectors.tracing import tracer


@pytest.fixture(autouse=True)
def usual_warm_up(monkeypatch):
    """An inline worker's `init_fn` may shorten it, in this very process."""
    monkeypatch.setattr(tracer, "WARM_UP_CALLS", tracer.WARM_UP_CALLS)

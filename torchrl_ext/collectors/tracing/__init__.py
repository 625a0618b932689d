"""Run a function of tensors without its Python: record one call, and replay it with ONNX Runtime."""

import os

# ONNX Runtime reads this when it is first imported, which `Tracer` puts off until there is something to run.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from torchrl_ext.collectors.tracing.tracer import Family, Tracer

__all__ = ["Family", "Tracer"]

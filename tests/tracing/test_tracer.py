"""The tracer alone, on generated functions; and what it imports."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_ext.collectors.tracing import Tracer, tracer

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[..., :-1],
    lambda x: x.movedim(0, -1),
    lambda x: x[None],
    lambda x: x.reshape(-1),
    lambda x: x[0] if x.ndim > 1 and len(x) else x,
    lambda x: x.diagonal() if x.ndim > 1 else x,
    lambda x: x.unfold(-1, 2, 2) if x.shape[-1] > 1 else x,
    lambda x: x.chunk(2, -1)[-1],
]
FRESH = [
    torch.clone,
    torch.tanh,
    lambda x: x.flip(0),
    lambda x: x.roll(1, -1),
    lambda x: x + torch.randn_like(x),
    lambda x: x.expand(2, *x.shape) * 1.5,
    lambda x: torch.stack([x, -x], -1),
    lambda x: torch.cat([x, x.sum(0, keepdim=True)]),
    lambda x: torch.where(x > 0, x, 0.5),
    lambda x: ((x * 3).long() % 2 + (x > 0)).float(),
    lambda x: x.double().cumsum(-1).float(),
    lambda x: x.sort(-1).values,
    lambda x: torch.special.i0(x.clamp(-1, 1)),  # ONNX has no such operator
]
IN_PLACE = [
    lambda x: x.mul_(0.5),
    lambda x: x.zero_(),
    lambda x: x.uniform_(),
    lambda x: x.copy_(x.flip(-1)),
    lambda x: x.add_(x.mean(), alpha=2),
    lambda x: x.masked_fill_(x > 0, -1),
    lambda x: torch.sin(x.clone(), out=x),
]


class State(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.arange(12.0).reshape(3, 4).t() / 10)


def function_of(steps, state):
    def function(inputs):
        tensors = [inputs["x",], state.kept]
        for operation, choice in steps:
            operand = tensors[-1 - choice % len(tensors)]
            tensors.append(operation(operand) if operand.numel() else operand)
        return {(str(i),): tensor.clone() for i, tensor in enumerate(tensors)}

    return function


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from([*VIEWS, *FRESH, *IN_PLACE * 2]), st.integers(0, 3)), min_size=3, max_size=9))
def test_views_and_changes_in_place(steps):
    traced_state, eager_state = State(), State()
    traced, eager = Tracer(function_of(steps, traced_state), [traced_state]), function_of(steps, eager_state)
    for call in range(tracer.WARM_UP_CALLS + 8):
        x = np.random.default_rng(call).normal(size=(2, 3, 4)).astype(np.float32)
        torch.manual_seed(call)
        expected = eager({("x",): torch.tensor(x)})
        torch.manual_seed(call)
        got = traced.run({("x",): x}) or traced.call({("x",): torch.tensor(x)})
        torch.testing.assert_close(
            {key: torch.as_tensor(value) for key, value in got.items()}, expected, atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(traced_state.kept, eager_state.kept, atol=1e-4, rtol=1e-4)
    assert traced.traced, traced.reason


EXTREMES = [[20, -19.9, 30, -12], [100, -100, 88.8, 1e4], [0, 0, -1, -1], [1, float("nan"), 2, 2], [1e-8, 0, -1e-9, 1]]
OPERATORS = {
    "log of sigmoid": lambda x: x.clamp(-30, 30).sigmoid().log(),
    "log of expm1": lambda x: x.abs().clamp(1e-9, 30).expm1().log(),
    "logaddexp": lambda x: torch.logaddexp(x, x.flip(0)),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "atan2": lambda x: torch.atan2(x[:2], x[2:]),
    "topk": lambda x: x.topk(2).indices,
    "argmax": torch.argmax,
    "amax": lambda x: x.amax(0),
    "max": torch.max,
    "max along": lambda x: x.max(0).values,
    "softmax": lambda x: x.softmax(0),
    "relu": torch.relu,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_values_unlike_those_recorded(name):
    traced = Tracer(lambda inputs: {("y",): OPERATORS[name](inputs["x",])}, [])
    for x in torch.cat([torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), torch.tensor(EXTREMES)]):
        got = traced.run({("x",): x.numpy()}) or traced.call({("x",): x})
        torch.testing.assert_close(torch.as_tensor(got["y",]), OPERATORS[name](x), rtol=1e-4, atol=1e-6, equal_nan=True)
    assert traced.traced


def test_a_failed_guard_leaves_the_state_and_the_noise_to_the_eager_call():
    state = State()

    def function(inputs):
        state.kept.add_(1)
        draw = torch.rand(1)
        torch.distributions.Exponential(draw - 0.1, validate_args=True)
        return {("draw",): draw}

    traced, draws = Tracer(function, [state]), []
    torch.manual_seed(0)
    for _ in range(200):
        try:
            draws.append(float((traced.run({}) or traced.call({}))["draw",][0]))
        except ValueError:
            draws.append(None)
    torch.manual_seed(0)
    expected = [float(torch.rand(1)) for _ in range(200)]
    assert traced.traced and draws == [draw if draw > 0.1 else None for draw in expected] and None in draws
    assert state.kept[0, 0] == 200


def test_a_short_run_imports_no_onnx_and_telemetry_is_off_before_it_does(tmp_path):
    program = """
        import os, sys
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        seen = []
        sys.addaudithook(
            lambda event, args: event == "import" and args[0] == "onnxruntime"
            and seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        )
        import gymnasium as gym, torch
        from tensordict.nn import TensorDictModule
        from torchrl_ext import Collector
        policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
        collector = Collector(gym.make("Pendulum-v1"), policy, frames_per_batch=600)
        collector.next()
        assert not {"onnx", "onnxruntime", "onnxscript"} & sys.modules.keys()
        collector.next()
        assert "traced" in repr(collector) and seen == ["1"], seen
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]

"""R2D2Loss with the networks and flags that users bring, against an actor's loop over the whole network."""

import inspect
import math
import threading
from functools import cache

import gymnasium as gym
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictModuleBase
from tensordict.nn import TensorDictSequential as Chain
from torch import nn
from torchrl.data import Unbounded
from torchrl.envs import GymWrapper, TensorDictPrimer, TransformedEnv
from torchrl.modules import (
    DistributionalQValueModule,
    GRUModule,
    LSTMModule,
    QValueModule,
    TransformerModule,
    recurrent_mode,
)

from tests.training.test_r2d2 import assert_matches, make_loss
from torchrl_ext import MultiSyncCollector, R2D2Loss, SequenceReplayBuffer

WIDTH = 3  # of observations, features, state and actions
KEYS = {"in_key": "x", "out_key": "x"}
LSTM_STATE = dict.fromkeys(["recurrent_state_h", "recurrent_state_c"], (1, WIDTH))
NEXT_H = ("next", "h")


class Cell(nn.GRUCell):
    def forward(self, x, h):
        h = super().forward(x, h)
        return h, h


class LearntStart(Cell):
    def forward(self, x, h, is_init):
        return super().forward(x, torch.where(is_init, self.bias_hh[:WIDTH], h))


class Dueling(nn.Linear):
    def forward(self, x):
        values = super().forward(x)
        return values - values.mean(1, keepdim=True) + x[:, :1]


class Wrapper(TensorDictModuleBase):
    def __init__(self, *modules):
        super().__init__()
        self.inner = Chain(*modules)
        self.in_keys, self.out_keys = self.inner.in_keys, self.inner.out_keys

    def forward(self, data):
        return self.inner(data)


class RunningSum(nn.Module):
    """Keeps its memory in itself. If `windows`, it takes whole episodes in recurrent mode, as a transformer does."""

    def __init__(self, windows):
        super().__init__()
        self.windows, self.total = windows, 0

    def forward(self, x, is_init):
        if self.windows and recurrent_mode():
            return x.cumsum(1)
        self.total = torch.where(is_init, x, self.total + x).detach()
        return self.total


def add(*keys, to="x"):
    return Module(lambda *values: sum(values).tanh(), list(keys), [to])


def transformer():
    return TransformerModule(WIDTH, WIDTH, num_heads=1, max_seq_len=16, **KEYS)


def remember_action():
    return Module(lambda action: nn.functional.one_hot(action, WIDTH).double(), ["action"], [NEXT_H])


def nested_cell(x, state):
    h = (x + state["a"] * state["b"]).tanh()
    return h, TensorDict(a=h, b=state["a"], batch_size=state.batch_size)


H = {"h": (WIDTH,)}
# name: the modules between the encoder and the head, and the shapes of their state
CORES = {
    "none": (lambda: [], {}),
    "dueling": (lambda: [Module(Dueling(WIDTH, WIDTH), ["x"], ["x"])], {}),
    "lstm": (lambda: [LSTMModule(WIDTH, WIDTH, **KEYS)], LSTM_STATE),
    "python lstm": (lambda: [LSTMModule(WIDTH, WIDTH, python_based=True, **KEYS)], LSTM_STATE),
    "wrapped lstm": (lambda: [Wrapper(add("x"), LSTMModule(WIDTH, WIDTH, **KEYS), add("x"))], LSTM_STATE),
    "wrapped lstm, dueling": (
        lambda: [Wrapper(LSTMModule(WIDTH, WIDTH, **KEYS), Module(Dueling(WIDTH, WIDTH), ["x"], ["x"]))],
        LSTM_STATE,
    ),
    "lstm whose state is read": (
        lambda: [
            LSTMModule(WIDTH, WIDTH, **KEYS),
            Module(lambda x, c: x + c[:, 0], ["x", ("next", "recurrent_state_c")], ["x"]),
        ],
        LSTM_STATE,
    ),
    "bidirectional": (
        lambda: [GRUModule(WIDTH, WIDTH, bidirectional=True, **KEYS), Module(nn.Linear(6, WIDTH), ["x"], ["x"])],
        {"recurrent_state": (2, WIDTH)},
    ),
    "cell": (lambda: [Module(Cell(WIDTH, WIDTH), ["x", "h"], ["x", NEXT_H])], H),
    "cell with one output": (lambda: [Module(nn.GRUCell(WIDTH, WIDTH), ["x", "h"], [NEXT_H]), add(NEXT_H)], H),
    "cell in two modules": (lambda: [add("x", "h"), Chain(add("x", to="y"), add("y", to=NEXT_H))], H),
    "learnt start": (lambda: [Module(LearntStart(WIDTH, WIDTH), ["x", "h", "is_init"], ["x", NEXT_H])], H),
    "nested state": (
        lambda: [Module(nested_cell, ["x", "s"], ["x", ("next", "s")])],
        {("s", "a"): (WIDTH,), ("s", "b"): (WIDTH,)},
    ),
    "lstm and cell": (
        lambda: [LSTMModule(WIDTH, WIDTH, **KEYS), Module(Cell(WIDTH, WIDTH), ["x", "h"], ["x", NEXT_H])],
        LSTM_STATE | H,
    ),
    "previous action": (lambda: [add("x", "h"), LSTMModule(WIDTH, WIDTH, **KEYS)], LSTM_STATE | H),
    "transformer": (lambda: [transformer()], {}),
    "transformer and lstm": (lambda: [transformer(), LSTMModule(WIDTH, WIDTH, **KEYS)], LSTM_STATE),
    "running sum": (lambda: [Module(RunningSum(True), ["x", "is_init"], ["x"])], {}),
}
ATTENDING = ("transformer", "transformer and lstm", "running sum")


def around(*core, after=()):
    encoder = Module(nn.Linear(WIDTH, WIDTH), ["observation"], ["x"])
    head = Module(nn.Linear(WIDTH, WIDTH), ["x"], ["action_value"])
    return Chain(encoder, *core, head, QValueModule(action_space="categorical"), *after).double()


@cache
def build(name):
    torch.manual_seed(0)
    network = around(*CORES[name][0](), after=[remember_action()] if name == "previous action" else [])
    return (*make_loss(network, gamma=0.9), network)


def make_sample(rows, burn_in, length, shapes):
    """A window from each string: " " is padding, "." a step, "l" a lost life, "t" a termination, "c" a truncation.

    A window that is not padded begins an episode if its string begins with "^". Episodes begin with a state of ones.
    """
    codes = torch.tensor([[ord(code) for code in row.removeprefix("^")] for row in rows])
    valid, lost, terminated, truncated = codes != ord(" "), *(codes == ord(code) for code in "ltc")
    done, shape = terminated | truncated, codes.shape
    is_init = valid & (done | ~valid).roll(1, 1)
    is_init[:, 0] = valid[:, 0] & torch.tensor([row[0] == "^" for row in rows])
    learning = torch.zeros_like(valid)
    learning[:, burn_in : burn_in + length] = True

    def noise(*size):
        return torch.randn(*shape, *size).double().masked_fill(~valid.reshape(*shape, *[1] * len(size)), math.nan)

    observation, after = noise(WIDTH), noise(WIDTH)
    goes_on = valid[:, 1:] & ~is_init[:, 1:]
    after[:, :-1][goes_on] = observation[:, 1:][goes_on]
    flags = {"done": done, "terminated": terminated, "end-of-life": lost | done}
    sample = TensorDict(
        observation=observation,
        action=torch.randint(WIDTH, shape),
        is_init=is_init[..., None],
        next={"observation": after, "reward": noise(1), **{key: flag[..., None] for key, flag in flags.items()}},
        validity_mask=valid,
        learning_mask=learning,
        collector={"mask": valid & learning, "episode_step": (~is_init).long()},
        priority_weight=torch.rand(shape[0], 1).add(0.1).expand(shape),
        batch_size=shape,
    )
    for key, size in shapes.items():
        sample[key] = noise(*size)
        sample[key][is_init] = 1
    return sample


def act(network, steps, keys):
    """An actor's action values at these steps of one episode, and at the observation after them."""
    state, values = steps[0].select(*keys)[None], []
    for t, step in enumerate([*steps, steps[-1]["next"]]):
        is_init = step["is_init"] if t < len(steps) else torch.tensor([False])
        data = TensorDict(observation=step["observation"][None], is_init=is_init[None], batch_size=[1]).update(state)
        if t < len(steps) and step["learning_mask"] and not (t and steps[t - 1]["learning_mask"]):
            data = data.detach()
        for module in network:
            data = module(data)
            if isinstance(module, QValueModule) and t < len(steps):
                data["action"] = step["action"][None]
        values.append(data["action_value"][0])
        state = data["next"].select(*keys) if keys else state
    return values


def loop_errors(sample, online, target, keys, n_step, done="done", terminated="terminated"):
    errors = {}
    for row, window in enumerate(sample):
        episodes = []
        for column in window["validity_mask"].nonzero().flatten().tolist():
            if not episodes or window["is_init"][column]:
                episodes.append([])
            episodes[-1].append(column)
        for columns in episodes:
            steps = [window[column] for column in columns]
            q, q_target = act(online, steps, keys), act(target, steps, keys)
            for t in (t for t, step in enumerate(steps) if step["collector", "mask"]):
                total, discount = 0.0, 1.0
                for u in range(t, min(t + n_step, len(steps))):
                    total += discount * steps[u]["next", "reward"].item()
                    discount *= 0.0 if steps[u]["next", terminated] else 0.9
                    if steps[u]["next", done] or steps[u]["next", terminated]:
                        break
                total += discount * q_target[u + 1][q[u + 1].argmax()].item()
                errors[row, columns[t]] = q[t][steps[t]["action"]] - total
    return errors


def assert_errors(loss, sample, errors):
    loss(sample)
    expected = torch.zeros_like(sample["td_error"])
    for at, error in errors.items():
        expected[at] = error.detach().abs()
    torch.testing.assert_close(sample["td_error"], expected)


@st.composite
def windows(draw):
    burn_in, length, bootstrap = draw(st.integers(0, 3)), draw(st.integers(1, 4)), draw(st.integers(0, 2))
    columns, rows = burn_in + length + bootstrap, []
    for _ in range(draw(st.integers(1, 3))):
        first, stop = draw(st.integers(0, burn_in)), draw(st.integers(burn_in + 1, columns))
        steps = draw(st.lists(st.sampled_from("....ltc"), min_size=stop - first, max_size=stop - first))
        rows.append(draw(st.sampled_from(["", "^"])) + (" " * first + "".join(steps)).ljust(columns))
    return rows, burn_in, length


@pytest.mark.parametrize("name", CORES)
def test_every_network_gives_an_actors_errors_and_gradients(name):
    loss, target, network = build(name)
    torch.manual_seed(0)
    loss.n_step = 3
    loss.set_keys(done=None, terminated=None)
    rows = ["^.........", "  ..t..c.", ".c...t   ", " ...c...t", "^..t.t...."]
    if name not in ATTENDING:
        rows.append(".........")
    sample = make_sample(rows, 3, 4, CORES[name][1])
    errors = loop_errors(sample, network, target, list(CORES[name][1]), 3)
    (assert_errors if name in ATTENDING else assert_matches)(loss, sample, errors)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    layout=windows(),
    name=st.sampled_from(list(CORES)),
    n_step=st.integers(1, 5),
    done=st.sampled_from(["done", "end-of-life"]),
    terminated=st.sampled_from(["terminated", "end-of-life"]),
)
def test_any_windows_and_flags_give_an_actors_errors(layout, name, n_step, done, terminated):
    loss, target, network = build(name)
    torch.manual_seed(0)
    rows, burn_in, length = layout
    if name in ATTENDING:
        rows = ["^" + row.removeprefix("^") for row in rows]
    loss.n_step = n_step
    loss.set_keys(done=done, terminated=terminated)
    sample = make_sample(rows, burn_in, length, CORES[name][1])
    errors = loop_errors(sample, network, target, list(CORES[name][1]), n_step, done, terminated)
    (assert_errors if name in ATTENDING else assert_matches)(loss, sample, errors)


def test_an_agents_lost_life_stops_only_its_own_return():
    torch.manual_seed(0)
    linear = nn.Linear(WIDTH, WIDTH).double()
    alone = [make_sample(rows, 1, 5, {}) for rows in ([".l..c..", " ...l. "], ["...lc..", " l.... "])]
    together = alone[0].copy()
    for key in ["observation", "action", ("next", "observation"), ("next", "reward"), ("next", "end-of-life")]:
        together[key] = torch.stack([sample[key] for sample in alone], 2)
    loss = R2D2Loss(Module(linear, ["observation"], ["action_value"]), n_step=3, delay_value=False)
    loss.set_keys(terminated="end-of-life")
    for sample in (together, *alone):
        loss(sample)
    torch.testing.assert_close(together["td_error"], torch.stack([sample["td_error"] for sample in alone], 2))


def predicting(core, name):
    """A network with a world model's head, and the same network without it."""
    torch.manual_seed(0)
    plain = around(*CORES[core][0]())
    head = Module(nn.Linear(WIDTH, WIDTH).double(), ["x"], [("next", name)])
    return Chain(*plain, head), plain


@pytest.mark.parametrize("core", ["none", "lstm", "cell", "transformer"])
def test_a_predicted_observation_is_not_taken_for_state(core):
    network, plain = predicting(core, "observation")
    sample = make_sample(["^.......", " ..c..t"], 2, 3, CORES[core][1])
    errors = loop_errors(sample, plain, plain, list(CORES[core][1]), 2)
    assert_errors(R2D2Loss(network, gamma=0.9, delay_value=False), sample, errors)


@pytest.mark.parametrize(("core", "state_keys"), [("none", []), ("lstm", []), ("cell", ["h"])])
@pytest.mark.parametrize("reads_more", [False, True])
def test_a_prediction_under_another_name_is_refused_until_the_state_is_named(core, state_keys, reads_more):
    network, plain = predicting(core, "position")
    inputs = ["position", "observation"] if reads_more else ["position"]
    reader = Module(lambda position, *_: position, inputs, ["seen"])
    network = Chain(reader, Module(plain[0].module, ["seen"], ["x"]), *network[1:])
    sample = make_sample(["^......." if reads_more else "......."], 2, 3, CORES[core][1])
    sample["position"], sample["next", "position"] = sample["observation"], sample["next", "observation"]
    with pytest.raises(ValueError, match="'position'.*state_keys"):
        R2D2Loss(network, delay_value=False)(sample)
    errors = loop_errors(sample, plain, plain, list(CORES[core][1]), 2)
    assert_errors(R2D2Loss(network, gamma=0.9, delay_value=False, state_keys=state_keys), sample, errors)
    with pytest.raises(ValueError, match="state_keys has.*'seen'"):
        R2D2Loss(network, state_keys=["seen"])


def test_help_explains_every_argument():
    for name in inspect.signature(R2D2Loss.__init__).parameters.keys() - {"self"}:
        assert f"{name}: " in R2D2Loss.__doc__


def test_a_transformer_learns_only_from_episodes_whose_start_it_sees():
    torch.manual_seed(0)
    network = around(transformer())
    loss, target = make_loss(network, gamma=0.9, n_step=2)
    with pytest.raises(ValueError, match="TransformerModule.*burn_in"):
        loss(make_sample(["....."], 2, 2, {}))
    sample = make_sample([" ....", "^....."], 2, 2, {})
    sample["collector", "episode_step"][0] += 7  # eviction has taken the start
    errors = loop_errors(sample, network, target, [], 2)
    assert_errors(loss, sample, {at: error for at, error in errors.items() if at[0] == 1})
    assert sample["collector", "mask"].sum(1).tolist() == [0, 2]
    assert loss(sample[:1])["loss"] == 0
    gradients = torch.autograd.grad(loss(sample)["loss"], list(network.parameters()))
    assert all(gradient.any() for gradient in gradients)


def test_a_module_that_needs_a_time_dimension_gets_one():
    def windows_only(x, h):
        return (torch.einsum("btf->btf", x + h).tanh(),) * 2

    torch.manual_seed(0)
    network = around(Module(windows_only, ["x", "h"], ["x", NEXT_H]))
    twin = Chain(network[0], add("x", "h"), Module(lambda x: x, ["x"], [NEXT_H]), *network[2:])
    sample = make_sample([" ..t..", "......"], 2, 3, H)
    assert_matches(R2D2Loss(network, gamma=0.9, delay_value=False), sample, loop_errors(sample, twin, twin, ["h"], 1))


def test_layers_with_noise_statistics_or_lazy_weights_are_taken():
    norm = nn.BatchNorm1d(WIDTH)
    layers = nn.Sequential(norm, nn.Dropout())
    layers.lock = threading.Lock()
    core = (nn.LazyLinear(WIDTH), layers, lambda x: x + torch.randn_like(x))
    network = around(*(Module(layer, ["x"], ["x"]) for layer in core))
    loss = R2D2Loss(network)
    for _ in range(2):
        loss(make_sample([" ..t..", "......"], 2, 3, {}))["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert norm.training and norm.num_batches_tracked == 2


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: around(Module(RunningSum(False), ["x", "is_init"], ["x"])), "RunningSum.*earlier calls"),
        (lambda: around(Module(nn.RNN(WIDTH, WIDTH), ["x"], ["x", "_"])), "RNN.*other rows"),
        (lambda: around(add("x", "h"), transformer(), after=[remember_action()]), "TransformerModule.*between"),
        (lambda: around(Module(lambda x: x.cumsum(-2)[:, :, :], ["x"], ["x"])), "lambda.*burn_in"),
        (lambda: around(Module(nn.Linear(7, WIDTH), ["x"], ["x"])), "Linear.*shapes"),
        (lambda: around(after=[DistributionalQValueModule("categorical", torch.ones(3))]), "Distributional"),
    ],
)
def test_what_cannot_be_unrolled_is_named(network, message):
    with pytest.raises(ValueError, match=message):
        R2D2Loss(network(), delay_value=False)(make_sample(["....."], 2, 2, H))


@pytest.mark.parametrize("written", [NEXT_H, "h"])
def test_a_collected_cell_gives_the_actors_errors_unless_it_overwrites_its_state(written):
    def env():
        cartpole = GymWrapper(gym.make("CartPole-v1"), categorical_action_encoding=True)
        return TransformedEnv(cartpole, TensorDictPrimer(h=Unbounded(4), default_value=0.5))

    torch.manual_seed(0)
    cell = Module(Cell(4, 4), ["observation", "h"], ["x", written])
    network = Chain(cell, Module(nn.Linear(4, 2), ["x"], ["action_value"]), QValueModule("categorical"))
    replay = SequenceReplayBuffer(100, burn_in=3, length=4, batch_size=16)
    with MultiSyncCollector([env], network, frames_per_batch=60, backend="inline") as collector:
        replay.extend(collector.next())
    sample, loss = replay.sample(), R2D2Loss(network, gamma=0, delay_value=False)
    if written == "h":
        with pytest.raises(ValueError, match="overwrites its input.*'h'"):
            loss(sample)
    else:
        loss(sample)
        expected = (sample["chosen_action_value"] - 1).abs() * sample["collector", "mask"][..., None]
        torch.testing.assert_close(sample["td_error"], expected)

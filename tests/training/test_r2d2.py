"""R2D2Loss against a loop that steps the networks one observation at a time."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, LSTMModule, QValueModule
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate

from torchrl_ext import R2D2Loss

OBS, HIDDEN, ACTIONS, LAYERS = 3, 4, 3, 2
STATES = {"lstm": ["recurrent_state_h", "recurrent_state_c"], "gru": ["recurrent_state"], "none": []}


def make_network(core="lstm", action_space="categorical"):
    keys = {"in_key": "embed", "out_key": "embed"}
    cores = {"lstm": LSTMModule, "gru": GRUModule}
    return TensorDictSequential(
        TensorDictModule(nn.Linear(OBS, HIDDEN), ["observation"], ["embed"]),
        *([cores[core](HIDDEN, HIDDEN, LAYERS, **keys)] if core in cores else []),
        TensorDictModule(nn.Linear(HIDDEN, ACTIONS), ["embed"], ["action_value"]),
        QValueModule(action_space=action_space),
    ).double()


def make_loss(network, **kwargs):
    """The loss, and a free-standing copy of its target network, which differs from the online one."""
    loss = R2D2Loss(network, **kwargs)
    if not loss.delay_value:
        return loss, network
    HardUpdate(loss, value_network_update_interval=1)
    target = copy.deepcopy(network)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter)
    return loss, target


def make_sample(spans, burn_in, length, bootstrap, core="lstm", state="per_step", one_hot=False):
    """Windows from `(first, stop, ending)` spans. Padding holds NaN, so reading it shows."""
    shape = (len(spans), burn_in + length + bootstrap)
    columns = torch.arange(shape[1])
    valid = torch.stack([(columns >= first) & (columns < stop) for first, stop, _ in spans])
    learning = ((columns >= burn_in) & (columns < burn_in + length)).expand(shape)

    def real(values):
        return values.double().masked_fill(~valid.reshape(*shape, *[1] * (values.ndim - 2)), math.nan)

    observations = torch.randn(shape[0], shape[1] + 1, OBS)
    action = torch.randint(ACTIONS, shape)
    flags = {name: torch.zeros(*shape, 1, dtype=torch.bool) for name in ("done", "terminated", "is_init")}
    for row, (first, stop, ending) in enumerate(spans):
        flags["done"][row, stop - 1] = ending != "goes on"
        flags["terminated"][row, stop - 1] = ending == "terminated"
        if first:
            flags["is_init"][row, first] = flags["done"][row, first - 1] = True
    sample = TensorDict(
        observation=real(observations[:, :-1]),
        action=nn.functional.one_hot(action, ACTIONS) if one_hot else action,
        is_init=flags.pop("is_init"),
        next={"observation": real(observations[:, 1:]), "reward": real(3 * torch.randn(*shape, 1)), **flags},
        validity_mask=valid,
        learning_mask=learning,
        collector={"mask": valid & learning},
        priority_weight=torch.rand(shape[0], 1).add(0.1).expand(shape),
        batch_size=shape,
    )
    for key in STATES[core] if state != "absent" else []:
        values = torch.randn(shape[0], 1 if state == "thinned" else shape[1], LAYERS, HIDDEN)
        sample[key] = real(values.expand(*shape, LAYERS, HIDDEN))
    return sample


def step_through(network, observations, state, detach_at):
    """Action values from the bare torch layers, one step at a time."""
    encoder, *core, head, _ = network
    rnn = core and next(module for module in core[0].modules() if isinstance(module, nn.RNNBase))
    values = []
    for t, observation in enumerate(observations):
        x = encoder.module(observation)[None]
        if rnn:
            state = [part.detach() for part in state] if t == detach_at else state
            x, state = rnn(x, tuple(state) if isinstance(rnn, nn.LSTM) else state[0])
            state = state if isinstance(rnn, nn.LSTM) else [state]
        values.append(head.module(x[0]))
    return values


def rescale(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 1e-3 * x


def unscale(y):
    return math.copysign(((math.sqrt(1 + 4e-3 * (abs(y) + 1.001)) - 1) / 2e-3) ** 2 - 1, y)


def loop_errors(sample, online, target, core, *, gamma, n_step, zero_state=False, rescaled=False, double=True):
    """δ for each learning step, as {(row, column): tensor}."""
    errors = {}
    for row, window in enumerate(sample):
        columns = window["validity_mask"].nonzero().flatten().tolist()
        steps = [window[column] for column in columns]
        observations = [step["observation"] for step in steps] + [steps[-1]["next", "observation"]]
        zeros = torch.zeros(LAYERS, HIDDEN, dtype=torch.double)
        state = [zeros if zero_state else steps[0][key] for key in STATES[core]]
        learned = [t for t, step in enumerate(steps) if step["learning_mask"]]
        q = step_through(online, observations, state, learned[0])
        q_target = step_through(target, observations, state, learned[0])
        for t in learned:
            total, discount, u = 0.0, 1.0, t
            while u < min(t + n_step, len(steps)):
                total += discount * steps[u]["next", "reward"].item()
                discount *= 0.0 if steps[u]["next", "terminated"] else gamma
                u += 1
            value = q_target[u][(q if double else q_target)[u].argmax()].item()
            total = rescale(total + discount * unscale(value)) if rescaled else total + discount * value
            action = steps[t]["action"]
            errors[row, columns[t]] = q[t][action.long().argmax() if action.ndim else action] - total
    return errors


def assert_matches(loss, sample, errors):
    """The loss, its gradients and `"td_error"` are those of the loop."""
    weights = {at: sample["priority_weight"][at].item() for at in errors}
    expected = sum(weights[at] * error**2 for at, error in errors.items()) / sum(weights.values())
    got = loss(sample)["loss"]
    expected_errors = torch.zeros(*sample.shape, 1, dtype=torch.double)
    for at, error in errors.items():
        expected_errors[at] = error.detach().abs()
    torch.testing.assert_close(sample["td_error"], expected_errors)
    torch.testing.assert_close(got, expected)
    parameters = list(loss.value_network.parameters())
    torch.testing.assert_close(torch.autograd.grad(got, parameters), torch.autograd.grad(expected, parameters))


@st.composite
def layouts(draw):
    burn_in, length, bootstrap = draw(st.integers(0, 4)), draw(st.integers(1, 4)), draw(st.integers(0, 3))
    span = st.tuples(
        st.integers(0, burn_in),
        st.integers(burn_in + 1, burn_in + length + bootstrap),
        st.sampled_from(["terminated", "truncated", "goes on"]),
    )
    return draw(st.lists(span, min_size=1, max_size=4)), burn_in, length, bootstrap


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    layout=layouts(),
    core=st.sampled_from(["lstm", "gru", "none"]),
    state=st.sampled_from(["per_step", "thinned", "absent", "ignored"]),
    n_step=st.none() | st.integers(1, 6),
    gamma=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    switches=st.tuples(*[st.booleans()] * 4),
)
def test_errors_loss_and_gradients_equal_a_plain_loop(layout, core, state, n_step, gamma, switches):
    torch.manual_seed(0)
    one_hot, rescaled, double, delayed = switches
    network = make_network(core, "one_hot" if one_hot else "categorical")
    loss, target = make_loss(
        network,
        gamma=gamma,
        n_step=n_step,
        stored_state=state != "ignored",
        value_rescaling=rescaled,
        double_dqn=double,
        delay_value=delayed,
    )
    sample = make_sample(*layout, core, state, one_hot)
    errors = loop_errors(
        sample,
        network,
        target,
        core,
        gamma=gamma,
        n_step=n_step or max(1, layout[-1]),
        zero_state=state in ("absent", "ignored"),
        rescaled=rescaled,
        double=double,
    )
    assert_matches(loss, sample, errors)


@pytest.mark.parametrize(
    ("ending", "targets"), [("terminated", [1.75, 1.5, 1]), ("truncated", [1.75 + 1, 1.5 + 2, 1 + 4])]
)
def test_targets_stop_at_a_termination_and_bootstrap_at_a_truncation(ending, targets):
    eights = nn.Linear(OBS, ACTIONS).double()
    nn.init.zeros_(eights.weight), nn.init.constant_(eights.bias, 8)
    sample = make_sample([(0, 3, ending)], 0, 3, 5, "none")
    sample["next", "reward"].fill_(1)
    R2D2Loss(eights, gamma=0.5, delay_value=False)(sample)
    assert sample["td_error"].flatten().tolist() == [8 - target for target in targets] + [0] * 5


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", ["auto", False])
def test_one_step_without_memory_is_dqn(reduction, weighted):
    network = make_network("none")
    options = {"loss_function": "smooth_l1", "reduction": reduction, "use_prioritized_weights": weighted}
    ours = R2D2Loss(network, gamma=0.9, n_step=1, delay_value=False, **options)
    stock = DQNLoss(network, action_space="categorical", delay_value=False, **options)
    stock.make_value_estimator(gamma=0.9)
    sample = make_sample([(1, 4, "terminated"), (0, 6, "goes on")], 2, 3, 1, "none").apply(torch.nan_to_num)
    torch.testing.assert_close(ours(sample.copy())["loss"], stock(sample.copy())["loss"], rtol=1e-6, atol=1e-6)


def test_the_sample_gains_only_the_errors_whatever_its_batch_shape():
    loss, _ = make_loss(make_network())
    sample = make_sample([(0, 6, "goes on"), (2, 4, "truncated")] * 2, 2, 3, 1).apply(torch.nan_to_num)
    before, grid, single = sample.clone(), sample.reshape(2, 2, 6).clone(), sample[1].clone()
    torch.testing.assert_close(loss(grid)["loss"], loss(sample)["loss"])
    loss(single)
    assert (sample.exclude("td_error") == before).all()
    assert not sample["td_error"].requires_grad
    torch.testing.assert_close(grid["td_error"].flatten(0, 1), sample["td_error"])
    torch.testing.assert_close(single["td_error"], sample["td_error"][1])


def test_masked_actions_are_never_bootstrapped_from():
    values = nn.Linear(OBS, ACTIONS).double()
    nn.init.zeros_(values.weight)
    values.bias.data = torch.tensor([1.0, 2.0, 50.0]).double()
    network = TensorDictSequential(
        TensorDictModule(values, ["observation"], ["action_value"]),
        QValueModule(action_space="categorical", action_mask_key="legal"),
    )
    sample = make_sample([(0, 2, "terminated")], 0, 2, 0, "none")
    sample["action"].zero_(), sample["next", "reward"].zero_()
    sample["legal"] = torch.tensor([[[True, True, True], [True, True, False]]])
    sample["next", "legal"] = torch.tensor([[[True, True, False], [False, False, False]]])
    R2D2Loss(network, gamma=1, delay_value=False, value_rescaling=True)(sample)
    assert sample["td_error"].flatten().tolist() == pytest.approx([2 - 1, 1 - 0])


def test_each_agent_of_a_group_gets_its_own_errors():
    linear = nn.Linear(OBS, ACTIONS).double()
    spans = [(1, 4, "terminated"), (0, 6, "goes on")]
    alone = [make_sample(spans, 2, 2, 2, "none") for _ in range(2)]
    together = alone[0].exclude("observation", "action", ("next", "observation"), ("next", "reward"))
    for path in [("observation",), ("action",), ("next", "observation"), ("next", "reward")]:
        together[(*path[:-1], "agents", path[-1])] = torch.stack([sample[path] for sample in alone], 2)
    network = TensorDictModule(linear, [("agents", "observation")], [("agents", "q")])
    loss = R2D2Loss(network, delay_value=False)
    loss.set_keys(action_value=("agents", "q"), action=("agents", "action"), reward=("agents", "reward"))
    loss(together)
    for agent, sample in enumerate(alone):
        R2D2Loss(linear, delay_value=False)(sample)
        torch.testing.assert_close(together["td_error"][:, :, agent], sample["td_error"])


@pytest.mark.parametrize("soft", [True, False])
def test_updaters_move_the_target_and_a_state_dict_restores_it(soft):
    network = make_network()
    loss = R2D2Loss(network, gamma=0.9, n_step=2)
    updater = SoftUpdate(loss, tau=0.25) if soft else HardUpdate(loss, value_network_update_interval=0)
    target = copy.deepcopy(network)
    sample = make_sample([(1, 5, "terminated"), (0, 6, "goes on")], 2, 3, 1)
    loss(sample)["loss"].backward()
    torch.optim.SGD(loss.parameters(), lr=0.1).step()
    updater.step()
    for old, new in zip(target.parameters(), network.parameters()):
        assert not torch.equal(old, new)
        old.data.lerp_(new.data, 0.25 if soft else 1.0)
    restored, _ = make_loss(make_network(), gamma=0.9, n_step=2)
    restored.load_state_dict(loss.state_dict())
    errors = loop_errors(sample, restored.value_network, target, "lstm", gamma=0.9, n_step=2)
    assert_matches(restored, sample, errors)


@pytest.mark.parametrize(
    "bad", [{"gamma": 1.5}, {"n_step": 0}, {"n_step": 2.5}, {"loss_function": "huber"}, {"reduction": "max"}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        R2D2Loss(make_network(), **bad)


def test_bad_samples_and_action_spaces_are_named():
    with pytest.raises(ValueError, match="one-hot or categorical"):
        R2D2Loss(make_network(action_space="mult_one_hot"))
    loss, _ = make_loss(make_network())
    sample = make_sample([(0, 6, "goes on")], 2, 3, 1)
    with pytest.raises(KeyError, match="SequenceReplayBuffer"):
        loss(sample.exclude("validity_mask"))
    with pytest.raises(KeyError, match="'next', 'observation'"):
        loss(sample.exclude(("next", "observation")))
    for key, value in [(("next", "done"), True), ("validity_mask", False)]:
        spliced = sample.clone()
        spliced[key][0, 3] = value
        with pytest.raises(ValueError, match="one episode"):
            loss(spliced)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_gives_the_cpu_result():
    loss, _ = make_loss(make_network())
    sample = make_sample([(1, 5, "terminated"), (0, 6, "goes on")], 2, 3, 1)
    expected = loss(sample.copy())["loss"]
    torch.testing.assert_close(loss.cuda()(sample.cuda())["loss"].cpu(), expected)

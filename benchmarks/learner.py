"""Forward and backward of `R2D2Loss`, against the same network and targets in plain torch.

    small   an LSTM of 64; 32 windows of 4 + 12 + 5 steps
    large   an LSTM of 256; 64 windows of 40 + 80 + 5 steps

In the rows "small" and "large" every window is full, and the two losses are checked to be equal. The "padded"
rows draw from episodes of one to three times a window's length. Plain torch does the same work there: it takes
padding for steps and only masks the errors, so its targets are wrong at the ends of episodes.

It runs on the GPU if there is one.
"""

import copy
from contextlib import nullcontext
from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import LSTMModule, QValueModule
from torchrl.objectives import SoftUpdate

from benchmarks.harness import interleave, parse_options, print_table, rate
from torchrl_ext import R2D2Loss, SequenceReplayBuffer

SHAPES = {"small": (64, 32, 4, 12), "large": (256, 64, 40, 80)}  # width, windows, burn-in, length
ROWS = [*SHAPES, *(f"{name}-padded" for name in SHAPES)]
STATE = ["recurrent_state_h", "recurrent_state_c"]
GAMMA, N_STEP = 0.99, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_sample(width, windows, burn_in, length, padded):
    columns = burn_in + length + N_STEP
    replay = SequenceReplayBuffer(60 * columns, burn_in=burn_in, length=length, bootstrap=N_STEP, alpha=0.9)
    for steps in torch.randint(columns, 3 * columns, (20,)).tolist():
        observation, done = torch.randn(steps + 1, 4), torch.arange(steps)[:, None] == steps - 1
        after = {"observation": observation[1:], "reward": torch.randn(steps, 1), "done": done, "terminated": done}
        state = {key: torch.randn(steps, 1, width).tanh() for key in STATE}
        episode = {"observation": observation[:-1], "action": torch.randint(2, (steps,)), "next": after, **state}
        replay.extend(TensorDict(episode, [steps]))
    sample = replay.sample(8 * windows)
    return (sample if padded else sample[sample["validity_mask"].all(1)])[:windows].clone()


def plain_loss(online, target, sample, burn_in, length):
    """A function that gives the loss from bare layers and tensors."""
    observation, action = sample["observation"], sample["action"][:, burn_in : burn_in + length, None]
    reward, terminated = (sample["next", key][:, burn_in:, 0] for key in ("reward", "terminated"))
    state = [sample[key][:, 0] for key in STATE]
    mask, weight = (sample[key][:, burn_in : burn_in + length] for key in (("collector", "mask"), "priority_weight"))

    def values(encoder, lstm, head):
        with torch.no_grad():
            _, warm = lstm(encoder(observation[:, :burn_in]), [part.transpose(0, 1).contiguous() for part in state])
        return head(lstm(encoder(observation[:, burn_in:]), warm)[0])

    def loss():
        q = values(*online)
        with torch.no_grad():
            returns = values(*target)[:, N_STEP:].gather(-1, q[:, N_STEP:].argmax(-1, keepdim=True)).squeeze(-1)
            for ahead in reversed(range(N_STEP)):
                steps = slice(ahead, ahead + length)
                returns = reward[:, steps] + GAMMA * returns.masked_fill(terminated[:, steps], 0)
        error, weights = q[:, :length].gather(-1, action).squeeze(-1) - returns, weight * mask
        return (weights * error**2).sum() / weights.sum()

    return loss


def measure(row, options):
    torch.manual_seed(0)
    (width, windows, burn_in, length), padded = SHAPES[row.removesuffix("-padded")], row.endswith("-padded")
    sample = make_sample(width, windows, burn_in, length, padded).to(DEVICE)
    encoder = nn.Sequential(nn.Linear(4, width), nn.ReLU())
    memory = LSTMModule(width, width, in_key="features", out_key="memory")
    head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
    network = TensorDictSequential(
        TensorDictModule(encoder, ["observation"], ["features"]),
        memory,
        TensorDictModule(head, ["memory"], ["action_value"]),
        QValueModule(action_space="categorical"),
    ).to(DEVICE)
    ours = R2D2Loss(network, gamma=GAMMA)
    SoftUpdate(ours, tau=0.01)
    layers = (encoder, memory.lstm, head)
    plain = plain_loss(copy.deepcopy(layers), copy.deepcopy(layers), sample, burn_in, length)
    losses = {"ours": lambda: ours(sample)["loss"], "plain": plain}
    if not padded:
        torch.testing.assert_close(losses["ours"](), plain(), rtol=1e-3, atol=1e-5)

    def contender(loss):
        def update():
            (value := loss()).backward()
            value.item()  # waits for the device
            return 1

        update()
        return nullcontext(partial(rate, update))

    rates = interleave({name: partial(contender, loss) for name, loss in losses.items()}, options)
    figures = {name: 1000 / value for name, value in rates.items()}
    if len(figures) == 2:
        figures["ours / plain"] = f"{figures['ours'] / figures['plain']:.2f}"
    return {"network": row, "real steps": f"{sample['validity_mask'].float().mean():.0%}", **figures}


if __name__ == "__main__":
    options = parse_options(__doc__, ROWS, ["ours", "plain"], seconds=0.3, repeats=11)
    torch.set_num_threads(1)
    columns = ["network", "real steps", "ours", "plain", "ours / plain"]
    rows = [measure(row, options) for row in options.rows]
    print_table(f"Milliseconds on {DEVICE}, forward and backward", columns, rows)

"""
R2D2 with free-running actors
=============================

In POPGym's RepeatPrevious, the agent must name the card that it saw some steps ago, so it has to remember. Two
actors, one bold and one nearly greedy, write into a prioritized sequence replay on disk at their own pace. A learner
in another process trains on it with burn-in and n-step targets. Stop the script at any moment and run it again: it
resumes from the stored replay and the learner's last checkpoint.

    python tutorials/04_r2d2.py
    python tutorials/04_r2d2.py --memoryless           # the same without the LSTM, which fails
    python tutorials/04_r2d2.py --learners 2           # DistributedDataParallel ranks
    python tutorials/04_r2d2.py --cartpole             # CartPole with its velocities hidden
    python tutorials/04_r2d2.py --atari ALE/Pong-v5    # needs gymnasium[atari], OpenCV, and in practice a GPU
"""

import argparse
import math
import os
import statistics
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import popgym.envs
import torch
import torch.distributed as dist
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import MLP, ConvNet, EGreedyModule, LSTMModule, QValueModule
from torchrl.objectives import SoftUpdate
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector, R2D2Loss, SequenceReplayBuffer

# %%
# Settings
# --------
# A window is `burn_in` steps that only warm up the LSTM, `length` steps to learn from, and `n_step` more
# for the last targets. `samples_per_insert` is how often, on average, a step is learned from.


@dataclass(frozen=True)
class Settings:
    run: Path
    atari: str | None = None
    cartpole: bool = False
    memoryless: bool = False
    seed: int = 0
    learners: int = 1
    seconds: float = 600
    target_return: float = 0.9
    size: int = 50_000
    min_size: int = 1000
    burn_in: int = 4
    length: int = 12
    n_step: int = 2
    batch_size: int = 32
    samples_per_insert: float = 24
    hidden: int = 64
    gamma: float = 0.5
    lr: float = 2e-3
    tau: float = 0.05
    epsilons: tuple[float, ...] = (0.4, 0.005)  # One for each actor.


CARTPOLE = {"target_return": 150, "gamma": 0.98, "n_step": 5, "epsilons": (0.2, 0.02)}
ATARI = {
    **{"seconds": math.inf, "target_return": math.inf, "size": 1_000_000, "min_size": 50_000},
    **{"burn_in": 40, "length": 80, "batch_size": 64, "samples_per_insert": 4, "hidden": 512},
    **{"gamma": 0.997, "lr": 1e-4, "tau": 0.002, "n_step": 5},
}
STATE = ["recurrent_state_h", "recurrent_state_c"]

# %%
# The env and the network
# -----------------------
# As in the R2D2 paper, the LSTM also sees the previous action and reward. A wrapper adds them to the observation.


class WithPrevious(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        previous = gym.spaces.Box(-np.inf, np.inf, (int(env.action_space.n) + 1,))
        self.observation_space = gym.spaces.Dict(observation=env.observation_space, previous=previous)

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return {"observation": observation, "previous": np.zeros(self.action_space.n + 1, np.float32)}, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        previous = np.float32([*(np.arange(self.action_space.n) == action), reward])
        return {"observation": observation, "previous": previous}, reward, *rest


def make_env(settings):
    if settings.atari:
        import ale_py

        gym.register_envs(ale_py)
        env = gym.wrappers.AtariPreprocessing(gym.make(settings.atari, frameskip=1))
        return WithPrevious(gym.wrappers.FrameStackObservation(env, 4))
    if settings.cartpole:  # Keep the cart's position and the pole's angle, brought to the same scale.
        space, scale = gym.spaces.Box(-5, 5, (2,)), np.float32([1, 10])
        return WithPrevious(gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2] * scale, space))
    one_hot = gym.wrappers.FlattenObservation(popgym.envs.RepeatPreviousEasy())
    return WithPrevious(gym.wrappers.DtypeObservation(one_hot, np.float32))


def make_network(settings):
    with make_env(settings) as env:
        actions, inputs = int(env.action_space.n), env.observation_space["observation"].shape[0]
    torch.manual_seed(settings.seed)
    hidden, relu = settings.hidden, {"activation_class": nn.ReLU}
    if settings.atari:
        convolutions = ConvNet(inputs, num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], **relu)
        scale = [TensorDictModule(lambda pixels: pixels / 255, ["observation"], ["hidden"])]
        encoder = nn.Sequential(convolutions, nn.Linear(64 * 7 * 7, hidden), nn.ReLU())
    else:
        scale, encoder = [], nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU())
    memory = [
        TensorDictModule(lambda *parts: torch.cat(parts, -1), ["hidden", "previous"], ["hidden"]),
        LSTMModule(hidden + actions + 1, hidden, in_key="hidden", out_key="hidden"),
    ]
    return TensorDictSequential(
        *scale,
        TensorDictModule(encoder, ["hidden" if scale else "observation"], ["hidden"]),
        *([] if settings.memoryless else memory),
        TensorDictModule(MLP(hidden, actions, num_cells=[hidden], **relu), ["hidden"], ["action_value"]),
        QValueModule(spec=Categorical(actions)),
    )


# %%
# The replay
# ----------
# It is a directory, which any process can open at any time, also after a crash. `state_keys` keeps the
# LSTM's state only where a window can start. `frame_stack` stores each Atari frame once, where a plain
# buffer would hold it eight times. With `samples_per_insert`, actors and learners wait for each other,
# so the result does not depend on which of them has the faster hardware.


def make_replay(settings):
    path = settings.run / "replay"
    if path.exists():
        return SequenceReplayBuffer.open(path)
    return SequenceReplayBuffer(
        settings.size,
        path=path,
        batch_size=settings.batch_size,
        burn_in=settings.burn_in,
        length=settings.length,
        bootstrap=settings.n_step,
        stride=settings.length // 2,
        alpha=0.6,
        beta=0.6,
        state_keys=None if settings.memoryless else STATE,
        frame_stack={"observation": 4} if settings.atari else None,
        samples_per_insert=settings.samples_per_insert,
        min_size=settings.min_size,
    )


# %%
# The learner
# -----------
# It opens the replay, leaves a checkpoint next to it, and sends its weights to the actors. With several
# ranks, each draws its own windows and sets their priorities, and the gradients are averaged.


def learn(rank, settings, sender, stop):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if torch.cuda.device_count() >= settings.learners else torch.device("cpu")
    replay = SequenceReplayBuffer.open(settings.run / "replay", device=device, share_frames=True)
    network = make_network(settings).to(device)
    loss = R2D2Loss(network, gamma=settings.gamma, value_rescaling=True)
    target = SoftUpdate(loss, tau=settings.tau)
    optimizer = torch.optim.Adam(network.parameters(), lr=settings.lr, fused=True)
    parts, updates = {"network": network, "loss": loss, "optimizer": optimizer}, 0
    checkpoint = settings.run / "learner.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        updates = saved["updates"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    if parallel := settings.learners > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(settings.run / "rendezvous"), settings.learners)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=settings.learners)
        loss = nn.parallel.DistributedDataParallel(loss)

    stopping = torch.zeros(1, device=device)
    while not stopping:
        for _ in range(16):
            sample = replay.sample(wait=True)
            loss(sample)["loss"].backward()
            nn.utils.clip_grad_norm_(network.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
            target.step()
            replay.update_tensordict_priority(sample)
            updates += 1
        if rank == 0:
            sender.send(TensorDictSequential(network))  # An actor's policy, less its exploration.
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "updates": updates}, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
        stopping.fill_(stop.is_set())
        if parallel:
            dist.all_reduce(stopping)  # The ranks must leave together.
    if parallel:
        del loss  # Gloo can deadlock if the wrapper outlives its process group.
        dist.destroy_process_group()


# %%
# The actors
# ----------
# Each builds its own policy, with its own epsilon. After `start()` they write straight into the replay, and take the
# learner's weights up between two steps. This process only watches the returns.


def make_policy(settings, epsilon):
    network = make_network(settings)
    explore = EGreedyModule(network[-1].spec, eps_init=epsilon, eps_end=epsilon)
    kept = ["action", *[("next", key) for key in STATE if not settings.memoryless]]
    return TensorDictSequential(network, explore, selected_out_keys=kept)


def make_collector(settings, replay, **options):
    collector = MultiSyncCollector(
        [partial(make_env, settings)] * len(settings.epsilons),
        policy_factory=[partial(make_policy, settings, epsilon) for epsilon in settings.epsilons],
        frames_per_batch=len(settings.epsilons) * 8 * 2 * settings.length,
        envs_per_worker=8,
        replay_buffer=replay,
        **options,
    )
    collector.set_seed(settings.seed + replay.write_count)
    return collector


def train(settings, make_collector, watched):
    """Run until each watched actor is at the target return, or the time is up. `watched` maps names to actors.

    Returns (seconds, steps, mean return) points for each of them.
    """
    settings.run.mkdir(parents=True, exist_ok=True)
    (settings.run / "rendezvous").unlink(missing_ok=True)
    replay, stop = make_replay(settings), torch.multiprocessing.get_context("spawn").Event()
    if replay.write_count:
        print(f"Resuming from {len(replay):,} stored steps. To start afresh, delete {settings.run}")

    returns, curves = {name: [] for name in watched}, {name: [] for name in watched}
    with make_collector(settings, replay) as collector, tqdm(initial=replay.write_count, unit=" steps") as bar:
        start, arguments = time.monotonic(), (settings, collector.weight_sender(), stop)
        collector.start()
        learners = torch.multiprocessing.spawn(learn, arguments, settings.learners, join=False, daemon=True)
        while not learners.join(timeout=0.1):  # This raises if a learner has failed.
            episodes, seconds, means = collector.episodes(), time.monotonic() - start, {}
            for name, actor in watched.items():
                returns[name] += episodes["return"][episodes["worker_id"] == actor].tolist()
                means[name] = statistics.fmean(returns[name][-50:] or [math.nan])
                curves[name].append((seconds, replay.write_count, means[name]))
            bar.set_postfix(means, refresh=False)
            bar.update(replay.write_count - bar.n)
            solved = all(len(returns[name]) >= 50 and means[name] >= settings.target_return for name in watched)
            if solved or seconds > settings.seconds:
                break
        stop.set()
        while not learners.join():
            pass
    return curves


# %%
# The result
# ----------
# The greedier actor's return rises from -0.5, which is guessing, to 0.9 of at most 1. Without memory it stays put.


def report(curves, path):
    """Draw and print the results of `train`."""
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for name, curve in curves.items():
        axes.plot([point[1] for point in curve], [point[2] for point in curve], label=name)
        print("{}: after {:.0f} s and {:,} steps, the mean return is {:.3g}.".format(name, *curve[-1]))
    axes.set(xlabel="env steps", ylabel="mean return, last 50 episodes")
    axes.legend()
    figure.savefig(path)
    print(f"Plot: {path}")


def parse_settings(parser, **defaults):
    """Add the learner's options to `parser`, and return the settings with all parsed arguments."""
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="for the replay, checkpoint and plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    parser.add_argument("--seconds", type=float, help="the time limit")
    parser.add_argument("--memoryless", action="store_true", help="leave out the LSTM")
    parser.add_argument("--learners", type=int, default=1, help="DistributedDataParallel ranks")
    parser.add_argument("--cartpole", action="store_true", help="CartPole with its velocities hidden")
    parser.add_argument("--atari", metavar="ID", help="such as ALE/Pong-v5; the replay takes 8 GB of disk")
    parser.set_defaults(**defaults)
    args = parser.parse_args()
    task, changes = (args.atari, ATARI) if args.atari else ("cartpole", CARTPOLE) if args.cartpole else ("repeat", {})
    words = [Path(parser.prog).stem, task.split("/")[-1], f"seed{args.seed}"]
    run = args.out / "-".join(words + ["memoryless"] * args.memoryless + ["short"] * args.short)
    settings = Settings(run, args.atari, args.cartpole, args.memoryless, args.seed, args.learners, **changes)
    if args.short:
        settings = replace(settings, seconds=1, size=2000, min_size=200, burn_in=2, length=4, batch_size=2)
    return replace(settings, seconds=args.seconds or settings.seconds), args


if __name__ == "__main__":
    settings, args = parse_settings(argparse.ArgumentParser(description="R2D2 with free-running actors."))
    curves = train(settings, make_collector, watched={"memoryless" if settings.memoryless else "recurrent": 1})
    report(curves, args.out / "r2d2.png")

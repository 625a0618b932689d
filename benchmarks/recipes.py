"""The envs and actors of TorchRL's own PPO recipes, each with one env."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.modules import MLP, ActorValueOperator, ConvNet, ValueOperator

from benchmarks.envs import import_atari, import_mujoco
from benchmarks.policies import categorical_actor, squashed_actor


def mujoco_env():
    import_mujoco()
    observation = {"in_keys": ["observation"]}
    transforms = envs.Compose(
        envs.VecNorm(**observation, decay=0.99999, eps=0.01),
        envs.ClipTransform(**observation, low=-10, high=10),
        envs.RewardSum(),
        envs.StepCounter(),
        envs.DoubleToFloat(**observation),
    )
    return envs.TransformedEnv(envs.GymEnv("HalfCheetah-v4", device="cpu"), transforms)


def mujoco_actor(env):
    actions, space = env.action_spec.shape[-1], env.action_spec.space
    network = MLP(env.observation_spec["observation"].shape[-1], actions, num_cells=[64, 64], activation_class=nn.Tanh)
    bounds = {"low": space.low, "high": space.high}
    return squashed_actor(network, actions, spec=env.full_action_spec_unbatched, distribution_kwargs=bounds)


def _atari_game():
    import_atari()
    pixels = {"frame_skip": 4, "from_pixels": True, "pixels_only": False}
    game = envs.GymEnv("PongNoFrameskip-v4", **pixels, categorical_action_encoding=True, device="cpu")
    return envs.TransformedEnv(game, envs.Compose(envs.NoopResetEnv(30, random=True), envs.EndOfLifeTransform()))


def atari_env():
    games = envs.ParallelEnv(1, envs.EnvCreator(_atari_game), serial_for_single=True, device="cpu")
    transforms = envs.Compose(
        envs.RenameTransform(["pixels"], ["pixels_int"]),
        envs.ToTensorImage(in_keys=["pixels_int"], out_keys=["pixels"]),
        envs.GrayScale(),
        envs.Resize(84, 84),
        envs.CatFrames(4, dim=-3),
        envs.RewardSum(),
        envs.StepCounter(4500),
        envs.SignTransform(in_keys=["reward"]),
        envs.DoubleToFloat(),
        envs.VecNorm(in_keys=["pixels"]),
    )
    return envs.TransformedEnv(games, transforms)


def atari_actor(env):
    """The policy's half of an actor and a critic that share the DQN network."""
    convolutions = ConvNet(num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], activation_class=nn.ReLU)
    size = convolutions(torch.zeros(env.observation_spec["pixels"].shape)).shape[-1]  # Also fills in its lazy layer.
    dense = MLP(size, 512, num_cells=[], activation_class=nn.ReLU, activate_last_layer=True)
    logits = MLP(512, env.action_spec.space.n, num_cells=[])
    return ActorValueOperator(
        TensorDictModule(nn.Sequential(convolutions, dense), ["pixels"], ["common_features"]),
        categorical_actor(logits, ["common_features"], spec=env.full_action_spec_unbatched),
        ValueOperator(MLP(512, 1, num_cells=[]), in_keys=["common_features"]),
    ).get_policy_operator()

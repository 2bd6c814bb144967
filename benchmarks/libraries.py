"""A workload as each library takes it. Imports are local, since a process times its own library's."""

import importlib
from functools import partial
from typing import Any

import gymnasium as gym
from workloads import Workload


def make_env(work: Workload) -> Any:
    if work.agents > 1:
        importlib.import_module("mpe2")  # which registers its ids
        return importlib.import_module("pettingzoo").make("parallel", work.env)
    env = gym.make(work.env, **work.env_kwargs)
    for wrapper, kwargs in work.wrappers:
        env = wrapper(env, **kwargs)
    return env


def ours(work: Workload, total: int, compile: Any, eval_episodes: int = 0) -> tuple[Any, Any]:
    """The model and the datamodule."""
    from lightning import seed_everything

    import lit_rl

    seed_everything(0)
    own = {"normalize_observations": work.normalize, "normalize_rewards": work.normalize, **work.own_settings}
    if work.recurrent_size:
        own |= {"recurrent": "lstm", "recurrent_size": work.recurrent_size, "sequence_length": work.settings["n_steps"]}
    model = getattr(lit_rl, work.algorithm)(total_timesteps=total, compile=compile, **own, **work.settings)
    wrappers: list[Any] = [{wrapper: kwargs} for wrapper, kwargs in work.wrappers]
    env = work.own_env or work.env, work.num_envs, work.env_kwargs, wrappers
    options = {"num_workers": work.workers or None, "eval_episodes": eval_episodes}
    return model, lit_rl.EnvDataModule(*env, **options, central_critic=work.agents == 1)  # the peer has none


def peer(work: Workload, package: str = "stable_baselines3", device: str = "cpu", seed: int = 0) -> Any:
    """The model of Stable-Baselines3, or of a package with its interface."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    package, name = ("sb3_contrib", "MaskablePPO") if work.masks else (package, work.algorithm)
    if package == "stable_baselines3" and name in ("TQC", "CrossQ", "QRDQN"):
        package = "sb3_contrib"
    if work.recurrent_size:
        package, name = "sb3_contrib", "RecurrentPPO"
    algorithm = getattr(importlib.import_module(package), name)
    processes: Any = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if work.workers else {}
    settings = dict(work.settings)
    if work.agents > 1:
        return algorithm("MlpPolicy", _agents_as_rows(work), device=device, **peer_settings(settings, None))
    env = make_vec_env(partial(make_env, work), work.num_envs, seed=seed, **processes)
    shape = env.observation_space.shape
    policy = "MultiInputPolicy" if shape is None else "CnnPolicy" if len(shape) == 3 else "MlpPolicy"
    settings = peer_settings(settings, env.action_space)
    if work.recurrent_size:
        shared = {"lstm_hidden_size": work.recurrent_size, "shared_lstm": True, "enable_critic_lstm": False}
        policy, settings["policy_kwargs"] = "MlpLstmPolicy", settings["policy_kwargs"] | shared
    return algorithm(policy, VecNormalize(env) if work.normalize else env, seed=seed, device=device, **settings)


def _agents_as_rows(work: Workload) -> Any:
    import multiprocessing

    import supersuit

    multiprocessing.set_start_method("fork", force=True)
    rows = supersuit.pettingzoo_env_to_vec_env_v1(make_env(work))
    return supersuit.concat_vec_envs_v1(rows, work.num_envs, num_cpus=work.workers, base_class="stable_baselines3")


def peer_settings(settings: dict[str, Any], action_space: Any) -> dict[str, Any]:
    """Our arguments as the peers take them."""
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    converted = dict(settings)
    for_policy = "net_arch", "n_quantiles", "log_std_init", "use_expln"
    if of_policy := {key: converted.pop(key) for key in for_policy if key in converted}:
        converted["policy_kwargs"] = of_policy
    if noise := settings.get("action_noise"):
        zeros = np.zeros(action_space.shape)
        converted["action_noise"] = NormalActionNoise(zeros, zeros + noise["sigma"])
    return converted


def rejax(work: Workload) -> Any:
    """Its PPO, for `work.steps` steps without evaluation."""
    from rejax import PPO

    settings = work.settings
    return PPO.create(
        env=work.env,
        num_envs=work.num_envs,
        num_steps=settings["n_steps"],
        num_epochs=settings["n_epochs"],
        num_minibatches=work.num_envs * settings["n_steps"] // settings["batch_size"],
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": settings["net_arch"]},
        total_timesteps=work.steps,
        eval_freq=work.steps,
        skip_initial_evaluation=True,
        **{key: settings[key] for key in ("learning_rate", "gamma", "gae_lambda", "ent_coef", "max_grad_norm")},
    ).replace(eval_callback=lambda *_: ())

"""Exported files act as `predict` does, in a process that has no lit_rl."""

import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import nn

import lit_rl
from helpers import ROOT, fit, rich, same, saved, small, task
from lit_rl import DQN, PPO, SAC, InputError
from lit_rl.cli import main
from lit_rl.exporting import formats
from lit_rl_datamodules.spaces import leaves, nest
from lit_rl_datamodules.spaces.masks import MaskFormat
from toys import Masked, Table

VECTOR = spaces.Box(-3, 3, (3,))
ELSEWHERE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["lit_rl", "lit_rl_datamodules", "lightning", "gymnasium", "toys", "torch"]))
inputs, wanted = pickle.load(open("case.pickle", "rb"))
import numpy, onnxruntime
numpy.testing.assert_allclose(onnxruntime.InferenceSession("p.onnx").run(None, inputs)[0], wanted, atol=1e-5)
del sys.modules["torch"]
import torch
got = torch.export.load("p.pt2").module()(torch.tensor(inputs["observation"]))
numpy.testing.assert_allclose(got.numpy(), wanted, atol=1e-5)
"""


def runtime():
    return pytest.importorskip("onnxruntime", reason="onnxruntime is not installed, and has no build for Python 3.15")


def built(observation_space, action_space, cls=PPO, **kwargs):
    """Random weights, which are large enough for the actions to vary."""
    model = small(cls, **kwargs)
    model.build(observation_space, action_space)
    model.spaces = observation_space, action_space
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=1 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1)
    return model


def batch_of(space, rows=6):
    space.seed(1)
    return concatenate(space, [space.sample() for _ in range(rows)], create_empty_array(space, rows))


def assert_acts_alike(model, path, observation=None, mask=None):
    """Export, and compare a batch and its first row with `predict`."""
    onnxruntime = runtime() if path.endswith("onnx") else None
    signature, space = lit_rl.export(model, path), model.policy.observation_space
    observation = batch_of(space) if observation is None else observation
    arrays = [leaf.of(observation) for leaf in leaves(space)] + ([] if mask is None else [mask])
    wanted = model.predict(observation, action_mask=mask)
    run = onnxruntime.InferenceSession(path).run if path.endswith("onnx") else torch.export.load(path).module()
    for rows in (len(wanted), 1):
        if path.endswith("onnx"):
            inputs = {port.name: array[:rows] for port, array in zip(signature.inputs, arrays, strict=True)}
            got = run([signature.output.name], inputs)[0]
        else:
            tensors = [torch.tensor(array[:rows]) for array in arrays]
            got = run(nest(space, tensors), *tensors[len(leaves(space)) :]).numpy()
        np.testing.assert_allclose(got, wanted[:rows], atol=1e-4, strict=True)
    return signature


def test_the_command_writes_files_that_need_no_lit_rl(capsys):
    runtime()
    model, path = saved(rich(SAC, total_timesteps=32), task("Pendulum-v1"))
    main(["export", "--ckpt_path", path, "--output", "p.onnx", "--output", "p.pt2"])
    assert "input  observation: float32 [batch, 3]\noutput action: float32 [batch, 1]" in capsys.readouterr().out
    observation = batch_of(model.spaces[0])
    Path("case.pickle").write_bytes(pickle.dumps(({"observation": observation}, model.predict(observation))))
    subprocess.run([sys.executable, "-c", ELSEWHERE], check=True)
    archive = zipfile.ZipFile("p.pt2")
    content = Path("p.onnx").read_bytes() + b"".join(map(archive.read, archive.namelist()))
    assert not [place for place in (ROOT, Path.cwd(), sys.prefix, "site-packages") if str(place).encode() in content]
    assert {path.name for path in Path().iterdir()} == {"model.ckpt", "p.onnx", "p.pt2", "case.pickle"}


@pytest.mark.parametrize(("name", "path"), [("dqn", "p.pt2"), ("ddpg", "p.pt2"), ("td3", "p.onnx")])
def test_algorithms(name, path):
    assert_acts_alike(lit_rl.load(ROOT / f"tests/format_1/{name}.ckpt"), path)


@pytest.mark.parametrize(
    ("checkpoint", "sizes", "path"),
    [
        ("tests/format_1/pomo.ckpt", {"customers": 11}, "p.pt2"),
        ("configs/pretrained/workflow.ckpt", {"tasks": 7}, "p.onnx"),
    ],
)
@pytest.mark.slow
def test_policies_for_sets(checkpoint, sizes, path):
    """They act on instances of another size than they were trained on."""
    data = lit_rl.EnvDataModule.load_from_checkpoint(ROOT / checkpoint, env_kwargs=sizes)
    env = lit_rl.TaskEnv(data.factory.open(1, 0).task)
    space = env.observation_space
    observation = concatenate(space, [env.reset(seed=seed)[0] for seed in range(4)], create_empty_array(space, 4))
    signature = assert_acts_alike(lit_rl.load(ROOT / checkpoint), path, observation)
    assert [port.name for port in signature.inputs] == [*space]
    assert "action_mask: int8 [batch, any]" in map(str, signature.inputs)


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Discrete(5, start=-2), spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 0]], dtype="int32")),
        (spaces.Box(0, 255, (8, 9, 3), np.uint8), spaces.MultiBinary(3)),
        (spaces.Tuple([spaces.Box(-1, 1, (), np.float64), spaces.MultiBinary(2)]), spaces.Box(0, 9, (2, 2), np.int32)),
    ],
)
def test_spaces(observation_space, action_space):
    assert_acts_alike(built(observation_space, action_space), "p.onnx")


@pytest.mark.parametrize("path", ["p.onnx", "p.pt2"])
def test_inputs_are_named_after_awkward_keys(path):
    nested = spaces.Dict({"b": spaces.Tuple([VECTOR, spaces.Discrete(3)])})
    keys = ["action", "linear", "a.b.0", "it's a/b", "é"]
    space = spaces.Dict([("a", nested), *((key, VECTOR) for key in keys), ("secret", VECTOR)])
    signature = assert_acts_alike(built(space, VECTOR, critic_keys=["secret"]), path)
    assert [port.name for port in signature.inputs] == ["a.b.0", "a.b.1", "action", "linear", "a.b.0_", *keys[3:]]
    assert signature.output == ("action_", (3,), "float32")


@pytest.mark.parametrize(
    ("kind", "via", "path"),
    [
        ("discrete", "info", "p.onnx"),
        ("multi", "method", "p.pt2"),
        ("bits", "observation", "p.onnx"),
        ("multi-tuple", "observation", "p.pt2"),
    ],
)
def test_masks(kind, via, path):
    model = fit(small(total_timesteps=8), task(Masked, env_kwargs={"kind": kind, "via": via}))
    env, space = Masked(kind, via), model.spaces[0]
    shown = [(env.reset(seed=seed)[0], env.mask, env.legal) for seed in range(5)]
    observation, flags = concatenate(space, [row[0] for row in shown], create_empty_array(space, 5)), None
    if via != "observation":
        flags = np.zeros((5, MaskFormat(env.action_space).width), bool)
        MaskFormat(env.action_space).write(np.stack([row[1] for row in shown]), flags)
    assert_acts_alike(model, path, observation, flags)
    assert np.array_equal(model.predict(observation, action_mask=flags), [row[2] for row in shown])


@pytest.mark.slow
def test_float64_stays_unless_the_runtime_lacks_a_layer():
    onnxruntime, wide = runtime(), spaces.Box(-3, 3, (3,), np.float64)
    model = built(wide, wide).double()
    lit_rl.export(model, "p.onnx")
    got = onnxruntime.InferenceSession("p.onnx").run(None, {"observation": batch_of(wide)})[0]
    np.testing.assert_allclose(got, model.predict(batch_of(wide)), atol=1e-12)
    with pytest.warns(UserWarning, match="computes in float32"):
        assert_acts_alike(built(spaces.Box(0, 255, (6, 6, 1), np.uint8), wide).double(), "p.onnx")


def test_the_command_imports_only_the_encoder_that_it_is_told_to(monkeypatch):
    Path("own.py").write_text("import toys\nclass Mine(toys.Encoder): ...")
    monkeypatch.syspath_prepend(".")
    model, path = saved(small(encoder="own:Mine", encoder_kwargs={"noisy": True}, total_timesteps=8))
    monkeypatch.delitem(sys.modules, "own")
    with pytest.raises(SystemExit, match=r"--model\.encoder"):
        main(["export", "--ckpt_path", path, "--output", "p.pt2"])
    main(["export", "--ckpt_path", path, "--output", "p.pt2", "--model.encoder", "own:Mine"])
    observation = torch.randn(9, 4)
    assert torch.equal(torch.export.load("p.pt2").module()(observation), model.predict(observation))


def test_a_network_may_call_len_and_the_model_is_left_alone():
    model = built(VECTOR, spaces.Discrete(2), DQN, q_network=Table, net_arch=None).train()
    before, state = pickle.loads(pickle.dumps(model)), torch.get_rng_state()
    lit_rl.export(model, "p.pt2")
    assert same(model, before) and torch.equal(state, torch.get_rng_state())
    assert model.policy.training and all(parameter.requires_grad for parameter in model.policy.parameters())
    assert torch.export.load("p.pt2").module()(torch.zeros(7, 3)).shape == (7,)


class Branching(nn.Linear):
    def __init__(self, space):
        super().__init__(3, 3)

    def forward(self, values):
        return values if values.sum() > 0 else -values


class Noisy(Branching):
    def forward(self, values):
        return values + torch.randn_like(values)


@pytest.mark.parametrize(
    ("encoder", "actions", "cause"),
    [(Branching, VECTOR, "be traced"), (Noisy, VECTOR, "differ"), (Noisy, spaces.Discrete(9), "differ")],
)
def test_a_policy_that_cannot_be_exported_leaves_the_old_file(encoder, actions, cause):
    Path("p.pt2").write_text("old")
    with pytest.raises(InputError, match=cause):
        lit_rl.export(built(VECTOR, actions, encoder=encoder), "p.pt2")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("p.pt2", "old")]


def test_either_of_two_equal_choices_passes(monkeypatch):
    monkeypatch.setitem(formats.FORMATS, ".pt2", lambda *_: (b"", lambda arrays: [np.ones(len(arrays[0]), np.int64)]))
    model = built(VECTOR, spaces.Discrete(3), DQN)
    nn.init.zeros_(model.policy.actor[-1].weight)
    model.policy.actor[-1].bias.data = torch.tensor([5.0, 5.0 - 1e-6, 0.0])
    lit_rl.export(model, "p.pt2")
    model.policy.actor[-1].bias.data[1] = 4.99
    with pytest.raises(InputError, match="differ"):
        lit_rl.export(model, "p.pt2")


def test_bad_requests(monkeypatch):
    Path("folder.pt2").mkdir()
    Path("file").touch()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    causes = {"p.txt": "must end in", "folder.pt2": "is a folder", "file/p.pt2": "not a folder", "p.pt2": "no networks"}
    for path, cause in (causes | {"p.onnx": "extra `onnx`"}).items():
        with pytest.raises(InputError, match=cause):
            lit_rl.export(small(), path)

"""What a user's network says is honoured, as it would be in plain PyTorch."""

import gc
import weakref
from functools import partial

import pytest
import torch
from gymnasium import spaces
from lightning import Callback
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close

from helpers import fit, small, task, weights
from lit_rl import DQN, POMO, PPO, SAC, TD3, InputError
from lit_rl.engine.gradients import FlatLayout
from toys import Encoder, Sampler

VECTOR = spaces.Box(-1, 1, (3,))


class Watch(Callback):
    def on_after_backward(self, trainer, module):
        self.saw = True


def trained(cls, encoder, space=VECTOR, callbacks=(), **kwargs):
    torch.manual_seed(0)
    actions = spaces.Box(-1, 1, (1,)) if issubclass(cls, SAC | TD3) else spaces.Discrete(2)
    own = {"attention": None, "total_timesteps": 16} if cls is POMO else {"total_timesteps": 32}
    model = small(cls, encoder=encoder, **own | kwargs)
    return fit(model, task(partial(Sampler, space, actions)), callbacks=[*callbacks])


class Fixed(nn.Module):
    """Its first layer runs without gradients, and its last never runs."""

    def __init__(self, space):
        super().__init__()
        self.first, self.second, self.spare = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(1, 1)
        for layer in self.children():
            nn.init.constant_(layer.weight, 0.5)

    def forward(self, observation):
        with torch.no_grad():
            features = self.first(observation)
        return self.second(features)


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize(
    ("cls", "route", "optimizer"),
    [
        *[(cls, route, "AdamW") for cls in (PPO, SAC, POMO) for route in ("eager", "hooked")],
        *[(DQN, "compiled", "Adam"), (POMO, "compiled", "AdamW")],
    ],
)
def test_a_parameter_without_a_gradient_is_not_stepped(cls, route, optimizer):
    options = {"optimizer": optimizer, "optimizer_kwargs": {"weight_decay": 0.5}}
    model = trained(cls, Fixed, callbacks=[Watch()] * (route == "hooked"), compile=route == "compiled", **options)
    for encoder in (layer for layer in model.modules() if isinstance(layer, Fixed) and layer.second.bias.requires_grad):
        assert [bool((layer.weight == 0.5).all()) for layer in encoder.children()] == [True, False, True]
    if route == "compiled":
        eager = trained(cls, Fixed, **options)
        assert (model.compiled, model.global_step) == (True, eager.global_step)
        assert_close(weights(model), weights(eager), atol=1e-4, rtol=1e-3)


def test_a_gradient_on_any_rank_steps_the_parameter_on_all(monkeypatch):
    layout = FlatLayout([nn.Parameter(torch.zeros(2)) for _ in range(3)], world_size=2)
    theirs = layout.flatten([None, torch.ones(2), None])
    layout.total(theirs, (0, 2))
    monkeypatch.setattr("lit_rl.engine.gradients.sum_over_ranks", theirs.add)
    flat, missing = layout.total(layout.flatten([torch.ones(2), None, None]), (1, 2))
    assert (flat.tolist(), missing) == ([1, 1, 1, 1, 0, 0], (2,))


class Guarded(nn.Module):
    """Its own `train` keeps one BatchNorm evaluating. It also counts its passes in training mode."""

    def __init__(self, space):
        super().__init__()
        self.kept, self.free = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.register_buffer("passes", torch.zeros(()))

    def train(self, mode=True):
        super().train(mode)
        self.kept.eval()
        return self

    def forward(self, observation):
        self.passes = self.passes + self.training
        return self.kept(observation) + self.free(observation)


@pytest.mark.parametrize("cls", [PPO, POMO, DQN, TD3])
def test_modes_change_through_train_and_eval(cls):
    model = trained(cls, Guarded, callbacks=[Watch()] * (cls is TD3), net_arch=[4])
    encoder = model.policy.encoder
    assert (encoder.kept.num_batches_tracked, encoder.free.num_batches_tracked) == (0, encoder.passes)
    assert encoder.passes > 0
    assert not any(layer.training for layer in model.modules())
    if cls is TD3:
        assert model.target_actor[0].passes == encoder.passes


def test_predict_evaluates_and_leaves_the_modes_as_they_were():
    model = trained(PPO, Guarded).train()
    model.policy.actor.eval()
    modes, passes = [layer.training for layer in model.modules()], int(model.policy.encoder.passes)
    model.predict(VECTOR.sample())
    assert ([layer.training for layer in model.modules()], model.policy.encoder.passes) == (modes, passes)


class Caching(Encoder):
    """Makes a table when it is first needed, as rotary embeddings do. The trial pass at set-up has two rows."""

    table = None

    def forward(self, observation):
        if self.table is None or len(observation) > len(self.table):
            self.table = torch.ones(len(observation), 1)
        return super().forward(observation) * self.table[: len(observation)]


def test_a_tensor_that_is_cached_while_acting_can_be_trained_with():
    model = fit(small(DQN, encoder=Caching, batch_size=2, learning_starts=0, total_timesteps=16), task(num_envs=4))
    assert (model.global_step > 0, len(model.policy.encoder.table)) == (True, 4)


class Convolution(nn.Sequential):
    def __init__(self, space, layout="plain"):
        super().__init__(convolution := nn.Conv2d(2, 4, 2), nn.Flatten())
        if layout == "channels_last":
            self.to(memory_format=torch.channels_last)
        if layout == "gaps":
            convolution.weight = nn.Parameter(convolution.weight.detach().repeat_interleave(2, -1)[..., ::2])


class Rearrange(Callback):
    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step:
            module.to(memory_format=torch.channels_last)


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize(
    "options",
    [
        {"encoder_kwargs": {"layout": "channels_last"}},
        {"encoder_kwargs": {"layout": "channels_last"}, "compile": True},
        {"encoder_kwargs": {"layout": "gaps"}},
        {"callbacks": [Rearrange()]},
    ],
)
def test_the_layout_in_memory_changes_no_weight(options):
    run = partial(trained, DQN, Convolution, spaces.Box(-1, 1, (2, 3, 3)))
    assert_close(weights(run(**options)), weights(run()), atol=1e-5, rtol=1e-4)


class Holder(nn.Module):
    def __init__(self, space, parts, log):
        super().__init__()
        self.first, self.tied, self.gain = parts[0], parts[1], nn.Parameter(parts[2])
        log.append(self)

    def forward(self, observation):
        return self.tied(self.first(observation)) * self.gain


@pytest.mark.parametrize("via", ["keywords", "factory"])
def test_each_network_gets_its_own_copy_of_a_module(via):
    layer, gain, log = nn.Linear(3, 3), torch.ones(3), []
    before, keywords = weights(layer), {"parts": [layer, layer, gain], "log": log}
    if via == "keywords":
        model = trained(SAC, Holder, encoder_kwargs=keywords)
        assert (torch.equal(weights(layer), before), gain.tolist(), len(log)) == (True, [1, 1, 1], 3)
    else:
        model = trained(SAC, lambda space, one=Holder(VECTOR, **keywords): one)  # noqa: B008
    encoders = [model.policy.encoder, *model.networks.critics.members]
    assert all(encoder.first is encoder.tied for encoder in encoders)
    assert len({float(encoder.gain.detach().sum()) for encoder in encoders}) == 3
    assert len({float(encoder.first.weight.detach().sum()) for encoder in encoders}) == 3


def test_sparse_gradients_train_as_dense_ones_do():
    def run(sparse, **options):
        return weights(trained(DQN, lambda space: nn.Embedding(5, 4, sparse=sparse), spaces.Discrete(5), **options))

    assert_close(run(True), run(False))
    assert_close(run(True, callbacks=[Watch()]), run(False))
    assert not torch.equal(run(True, optimizer="SparseAdam"), run(True, learning_rate=0.0))


class Unusual(nn.Module):
    """Complex, float64 and lazy weights."""

    def __init__(self, space, spare=False):
        super().__init__()
        self.turn, self.gain = nn.Parameter(torch.ones(3, dtype=torch.cfloat)), nn.Parameter(torch.ones(3).double())
        self.layers = nn.ModuleList(nn.LazyLinear(4) for _ in range(1 + spare))

    def forward(self, observation):
        return self.layers[0](((observation + 1j) * self.turn).real * self.gain.float())


def test_weights_of_any_type_learn():
    encoder = trained(DQN, Unusual).policy.encoder
    assert (encoder.turn.imag != 0).all() and (encoder.gain != 1).all()
    with pytest.raises(InputError, match=r"lazy layers\.1\.weight"):
        trained(DQN, Unusual, encoder_kwargs={"spare": True})


class Scanning(Encoder):
    def forward(self, observation):
        def step(carry, column):
            following = (carry + column[:, None]).tanh()
            return following, following.clone()

        return scan(step, super().forward(observation), observation.T)[0]


@pytest.mark.usefixtures("traced")
def test_a_scan_with_a_backward_pass_is_never_compiled():
    with pytest.raises(InputError, match="`scan` with a backward pass"):
        trained(DQN, Scanning, compile=True)


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("compile", [False, True])
def test_a_model_that_is_dropped_is_freed(compile):
    model = fit(small(DQN, total_timesteps=24, compile=compile), task("lit_rl/CartPole-v0"))
    parts = [weakref.ref(part) for part in (model, model.replay, next(model.parameters()))]
    del model
    gc.collect()
    assert [part() for part in parts] == [None] * 3


def test_a_large_replay_buffer_first_frees_those_of_dropped_models():
    gc.disable()
    try:
        earlier = weakref.ref(fit(small(DQN, total_timesteps=24), task()).replay)
        fit(small(DQN, total_timesteps=24, buffer_size=5_000_000), task())
        assert earlier() is None
    finally:
        gc.enable()

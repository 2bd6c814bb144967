"""The command `lit-rl import`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning import Trainer

from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import warnings_as_notes
from lit_rl.commands.loading import given
from lit_rl.importing.agents import from_sb3, saved_num_envs
from lit_rl.importing.zoo import from_zoo
from lit_rl.runs.outputs import output_format
from lit_rl_datamodules import EnvDataModule, InputError


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    if bool(options.sb3) == bool(options.zoo):
        raise InputError("Give either --sb3 with an agent's zip, or --zoo with a YAML file of settings.")
    unused = (
        {"model": options.model} if options.sb3 else {"normalizer": options.normalizer, "data": given(options.data)}
    )
    if name := next((name for name, value in unused.items() if value), None):
        raise InputError(f"--{name} is for {'--zoo' if options.sb3 else '--sb3'}.")
    with warnings_as_notes():
        (_agent if options.sb3 else _settings)(options)


def _settings(options: Namespace) -> None:
    output_format(output := Path(options.output or _unless_taken(Path("config.yaml"))), (".yaml", ".yml"), "--output")
    if output.resolve() == Path(options.zoo).resolve():
        raise InputError(f"--output would overwrite {options.zoo}. Choose another name.")
    config = from_zoo(options.zoo, options.env, options.model)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(yaml.safe_dump(config, sort_keys=False, default_flow_style=None), "utf-8")
    print(f"wrote {output}. Train with `lit-rl fit --config {output}`")


def _agent(options: Namespace) -> None:
    output = options.output or _unless_taken(Path(options.sb3).with_suffix(".ckpt"))
    output_format(output, (".ckpt",), "--output")
    task = EnvDataModule(options.env, saved_num_envs(options.sb3), **given(options.data))
    model = from_sb3(options.sb3, task, options.normalizer)
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    score = trainer.validate(model, task, verbose=False)[0]["val/return"]
    trainer.save_checkpoint(output, weights_only=True)
    print(f"wrote {output}, with val/return {score:.6g}. Train on with `lit-rl fit --init_from {output}`")


def _unless_taken(default: Path) -> Path:
    """A file that the user has not named may be their own config, or an agent that they have trained on."""
    if default.exists():
        raise InputError(f"{default} exists. Choose a name with --output, which may also be this one.")
    return default


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl import", description=COMMANDS["import"].description)
    add = parser.add_argument
    add("--sb3", metavar="FILE", help="The zip that `model.save` wrote.")
    add("--zoo", metavar="FILE", help="A file of the Zoo's `hyperparams`, such as ppo.yml.")
    add("--env", required=True, metavar="ID", help="The agent's environment, or the one whose entry to convert.")
    add("--output", metavar="FILE", help="By default the zip's name with .ckpt, or config.yaml.")
    add("--model", metavar="NAME", help="For --zoo: the algorithm, if the file is not named after it.")
    add("--normalizer", metavar="FILE", help="For --sb3: a .npz file with the statistics of its VecNormalize.")
    add("--data.env_kwargs", type=dict[str, Any], help="For --sb3: keywords for the environment.")
    add("--data.wrappers", type=list[str | dict[str, Any]], help="For --sb3: the wrappers that it was trained with.")
    return parser

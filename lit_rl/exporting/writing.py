"""From a model to checked ONNX and `torch.export` files."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.algorithms import load
from lit_rl.checkpoints.writing import write_whole
from lit_rl.core.algorithm import Algorithm
from lit_rl.exporting.checking import check, made_up
from lit_rl.exporting.formats import FORMATS, to_onnx, trace
from lit_rl.exporting.interface import Signature, Standalone, standalone
from lit_rl.notices import without_notes
from lit_rl.runs.outputs import output_format
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.checkpoint_file import Source
from lit_rl_datamodules.support.extras import import_extra


def export(model: Algorithm | Source, *paths: str | os.PathLike[str]) -> Signature:
    """Write the policy, with its normaliser, masks and action scaling, as files that run without lit_rl.

    Nothing is written unless every file gives the actions that `predict` does. The model is left as it is.

    Args:
        model: A trained model, or its checkpoint.
        paths: Each ends in `.onnx`, or in `.pt2` for `torch.export`.

    Returns:
        The names, shapes and types of the inputs and the outputs.
    """
    targets = {path: output_format(path, FORMATS) for path in paths}
    if not (suffixes := sorted(set(targets.values()))):
        raise InputError("Name at least one file to write.")
    for name in ("onnxscript", "onnxruntime") if ".onnx" in suffixes else ():
        import_extra(name)
    model = model if isinstance(model, Algorithm) else load(model)
    model.check_built()
    with isolate_rng(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        module = standalone(copy.deepcopy(model.policy).cpu().requires_grad_(False)).eval()
        contents = _convert(module, suffixes)
    for path, suffix in targets.items():
        write_whole(path, contents[suffix])
    return module.signature


def _convert(module: Standalone, suffixes: Sequence[str]) -> dict[str, bytes]:
    batches, contents = made_up(module), {}
    with _explained("be traced by `torch.export` for a batch of any size"):
        program = trace(module, batches[0])
    for suffix in suffixes:
        with _explained(f"be written as {suffix}"):
            try:
                contents[suffix], run = FORMATS[suffix](module, program)
                narrowed = False
            except Exception as error:
                if not (narrowed := module.policy.anchor.dtype == torch.float64 and "NOT_IMPLEMENTED" in str(error)):
                    raise
                single = copy.deepcopy(module).float()
                contents[suffix], run = to_onnx(single, trace(single, batches[0]))
            check(module, run, batches)
        if narrowed:
            message = "ONNX Runtime lacks a float64 version of one of the layers, so the ONNX file computes in float32."
            warnings.warn(message, stacklevel=3)
    return contents


@contextmanager
def _explained(aim: str) -> Iterator[None]:
    """Replace the exporters' logs and warnings, which are about their own workings, with one error if they fail."""
    try:
        with without_notes(logging.ERROR), warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause: Any = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().split("\n\n")[0][:600] or type(cause).__name__
        raise InputError(f"The policy cannot {aim}, so nothing was written: {summary.rstrip('.')}.") from error

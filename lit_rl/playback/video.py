"""Videos of validation episodes."""

import tempfile
from pathlib import Path
from typing import Any, Literal

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.checkpoints.writing import write_whole
from lit_rl.core.algorithm import Algorithm
from lit_rl.playback.episodes import film, last_datamodule, policy_for
from lit_rl.playback.screens import ffmpeg, preview, video_file
from lit_rl.runs.callbacks.record import run_folder
from lit_rl_datamodules import EnvDataModule, InputError, checks
from lit_rl_datamodules.adapters.rendering import Camera, drawing
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.paths import local_path

TAG = "val/video"


class ValidationVideo(Callback):
    """After a validation, plays its first episodes again in an environment of its own, and records them.

    The first rank writes `videos/val_<steps>.mp4` in the run's folder, and gives it to TensorBoard and to any logger
    with `log_video`, such as that of Weights & Biases. Training is the same with and without it.

    Args:
        episodes: Episodes in each video.
        every_n_epochs: Validations between videos. The last one of a run always gets one.
        max_steps: Where a recorded episode is cut off.
        format: That of the file.
    """

    def __init__(
        self,
        episodes: Count = 1,
        every_n_epochs: Count = 1,
        max_steps: Count = 1000,
        format: Literal["mp4", "gif"] = "mp4",
    ) -> None:
        self.episodes = checks.count("episodes", episodes)
        self.every_n_epochs = checks.count("every_n_epochs", every_n_epochs)
        self.max_steps = checks.count("max_steps", max_steps)
        self.format = checks.choice("format", format, "mp4", "gif")
        self._camera: Camera | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_camera": None}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Draw once now, so that a run that cannot be recorded ends before it has cost anything."""
        if not (datamodule := last_datamodule(pl_module)).validates:
            raise InputError("`ValidationVideo` records validation, which is off. See `eval_episodes` and `eval_env`.")
        if datamodule.eval_num_envs == 0:
            raise InputError("`ValidationVideo` needs an environment of its own, which `eval_num_envs=0` rules out.")
        if trainer.is_global_zero:
            ffmpeg()
            with isolate_rng(), drawing():
                camera = self._open(datamodule)
                film(
                    policy_for(pl_module, camera, datamodule),
                    camera,
                    lambda frame: None,
                    datamodule.eval_seed,
                    max_steps=1,
                )

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        waits = trainer.state.fn == "fit" and (trainer.current_epoch + 1) % self.every_n_epochs
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if not trainer.is_global_zero or (waits and not is_last):
            return
        folder = run_folder(trainer)  # not `trainer.log_dir`, which waits for the other ranks
        name = f"videos/val_{pl_module.env_steps:09d}.{self.format}"
        with isolate_rng(), drawing(), tempfile.TemporaryDirectory() as scratch:
            try:
                local = local_path(target := f"{folder}/{name}")
                self._record(pl_module, path := local or Path(scratch, name))
                if not local:
                    write_whole(target, path.read_bytes())
                for logger in trainer.loggers:
                    _log(logger, path, pl_module.env_steps)
            except (InputError, OSError) as error:
                if trainer.state.fn != "fit":
                    raise
                rank_zero_warn(f"Training goes on without {name}: {error}")

    def _open(self, datamodule: EnvDataModule) -> Camera:
        # It stays open, because closing one environment can shut down the renderer that others draw with.
        self._camera = self._camera or Camera(datamodule.eval_factory, datamodule.eval_seed)
        return self._camera

    def _record(self, model: Algorithm, path: Path) -> None:
        camera = self._open(datamodule := last_datamodule(model))
        policy, cap = (
            policy_for(model, camera, datamodule),
            min(self.max_steps, datamodule.eval_max_steps or self.max_steps),
        )
        with video_file(path, camera.fps) as screen:
            for seed in range(datamodule.eval_seed, datamodule.eval_seed + self.episodes):
                film(policy, camera, screen, seed, cap, datamodule.eval_deterministic)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        camera, self._camera = self._camera, None
        if camera:
            camera.envs.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "exception")


def _log(logger: Any, path: Path, step: int) -> None:
    if isinstance(logger, TensorBoardLogger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        # TensorBoard plays a GIF that is logged as an image. `add_video` would need MoviePy and all frames at once.
        image = Summary.Image(encoded_image_string=preview(path))
        if writer := logger.experiment.file_writer:
            writer.add_summary(Summary(value=[Summary.Value(tag=TAG, image=image)]), step)
    elif hasattr(logger, "log_video"):
        logger.log_video(TAG, [str(path)], step=step)

"""Whole processes: kills, signals, full disks and several machines."""

import ctypes
import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import multiprocessing

import lit_rl
from helpers import fit, rich, same, saved, small, task
from lit_rl import DQN, RunDir
from lit_rl.cli import main
from lit_rl.runs import signals
from toys import Counter

LAST = "run/checkpoints/last.ckpt"
JOB = [
    *("fit", "--model=DQN", "--model.total_timesteps=3000", "--model.learning_starts=100", "--model.batch_size=16"),
    *("--data.env=CartPole-v1", "--data.num_envs=2", "--data.eval_every=500", "--data.eval_episodes=2"),
    "--trainer.accelerator=cpu",
]


def start(*flags, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "lit_rl", *flags]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
    )


def finish(process):
    try:
        return process.communicate(timeout=180)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def all_gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(ended, processes)), 30)
    return True


def steps_logged(folder, name):
    return [event.step for event in EventAccumulator(folder).Reload().Scalars(name)]


def rows(folder, name="val/return"):
    """The steps and values of one name in `metrics.jsonl`, after a check that no row repeats or goes back in time."""
    found = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    seconds = [row["seconds"] for row in found]
    assert seconds == sorted(seconds)
    assert len({row["env_steps"] for row in found}) == len(found)
    return [(row["env_steps"], row[name]) for row in found if name in row]


def test_one_command_survives_sigterm_to_the_whole_job_and_a_kill_and_ends_the_same():
    main([*JOB, "--run_dir=whole"])
    for number, code in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        before = Path(LAST).stat().st_mtime_ns if Path(LAST).exists() else None
        job = start(*JOB, "--run_dir=run", "--data.num_workers=2")
        wait_for(lambda before=before: Path(LAST).exists() and Path(LAST).stat().st_mtime_ns != before)
        workers = psutil.Process(job.pid).children(recursive=True)
        (os.killpg if number == signal.SIGTERM else os.kill)(job.pid, number)
        assert "Traceback" not in finish(job)
        assert (job.returncode, len(workers) >= 4, all_gone(workers)) == (code, True, True)
        assert RunDir("run").status()["state"] == ("interrupted" if number == signal.SIGTERM else "killed")
    main(["fit", "--run_dir=run"])
    for name in ("last", "best"):
        assert same(*(lit_rl.load(f"{folder}/checkpoints/{name}.ckpt") for folder in ("whole", "run")))
    assert set(steps_logged("run", "val/return")) == set(range(500, 3001, 500))
    assert rows("run") == rows("whole")


def train_until_killed():
    torch.set_num_threads(1)
    place = RunDir("run")
    model = rich(DQN, total_timesteps=10**6, net_arch=[256, 256], compile=False)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    place.trainer(**options).fit(model, task(eval_every=2), ckpt_path=place.last)  # it saves most of the time


def start_training(target=train_until_killed):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lit_rl.public", "torch._dynamo", "torch.utils.tensorboard"])
    (job := context.Process(target=target)).start()
    return job


def test_after_twenty_kills_the_last_checkpoint_always_loads():
    chance, steps = random.Random(0), 0
    for _ in range(20):
        job = start_training()
        wait_for(lambda steps=steps: Path(LAST).exists() and lit_rl.load(LAST).env_steps > steps)
        time.sleep(chance.uniform(0, 0.1))
        job.kill()
        job.join()
        steps = lit_rl.load(LAST).env_steps
    assert steps >= 40
    logged = [at for at, _ in rows("run", "train/steps_per_second")]
    assert logged == list(range(logged[0], logged[-1] + 1, logged[0]))  # no kill has left a gap
    assert abs(logged[-1] - steps) <= logged[0]
    assert len(list(Path(LAST).parent.iterdir())) <= 2


def test_a_second_process_is_refused_and_changes_nothing():
    job = start_training()
    try:
        wait_for(Path(LAST).exists)
        config = Path("run/config.yaml").read_bytes()
        with pytest.raises(SystemExit, match=f"Process {job.pid} on .* is training in"):
            main(["fit", "--run_dir=run"])
        with pytest.raises(lit_rl.InputError, match="is training in"):
            RunDir("run").trainer(accelerator="cpu").fit(small(), task())
        status = RunDir("run").status()
        assert (status["state"], status["pid"], Path("run/config.yaml").read_bytes()) == ("training", job.pid, config)
    finally:
        job.kill()
        job.join()


class Deadlocks(Counter):
    steps = 0

    def step(self, action):
        Deadlocks.steps += 1
        if Deadlocks.steps == 70:
            Path("stuck").touch()
            library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
            library.pthread_mutex_init(mutex, None)
            library.pthread_mutex_lock(mutex)
            library.pthread_mutex_lock(mutex)
        return super().step(action)


def train_until_stuck():
    signals.GRACE_SECONDS, signals.STUCK_SECONDS = 0.5, 0.2
    RunDir("run").trainer(accelerator="cpu", logger=False).fit(small(total_timesteps=128), task(Deadlocks))


def test_sigterm_saves_and_ends_a_run_that_is_stuck_where_python_runs_no_handler():
    job = start_training(train_until_stuck)
    try:
        wait_for(Path("stuck").exists)
        time.sleep(0.2)
        job.terminate()
        job.join(60)
    finally:
        job.kill()
    assert (job.exitcode, RunDir("run").status()["state"], lit_rl.load(LAST).env_steps) == (143, "interrupted", 64)


@pytest.mark.slow
def test_a_full_disk_is_a_message_and_the_last_checkpoint_stays():
    main([*JOB, "--run_dir=run", "--trainer.max_epochs=1"])
    limit = (20_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    job = start("fit", "--run_dir=run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    output = finish(job)
    assert (job.returncode, "checkpoint cannot be written" in output, "Traceback" in output) == (1, True, False)
    assert lit_rl.load(LAST).env_steps == 500
    assert {path.name for path in Path(LAST).parent.iterdir()} == {"best.ckpt", "last.ckpt"}


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_an_error(tmp_path):
    model, path = saved()
    tmp_path.chmod(0o555)
    with pytest.raises(PermissionError, match="cannot be written"):
        fit(small()).trainer.save_checkpoint(path)
    tmp_path.chmod(0o755)
    assert same(model, lit_rl.load(path))


@pytest.mark.slow
def test_two_ranks_stop_on_one_ranks_signal_and_go_on_exactly_on_two_machines():
    two = [*JOB, "--trainer.devices=2", "--model.total_timesteps=2000"]
    assert "Finished at 2,000 steps" in finish(start(*two, "--run_dir=whole"))
    job = start(*two, "--run_dir=run")
    wait_for(Path(LAST).exists)
    ranks = psutil.Process(job.pid).children()
    ranks[0].send_signal(signal.SIGTERM)
    assert "Stopping on a signal" in finish(job)
    assert (job.returncode != 0, all_gone(ranks), 500 < lit_rl.load(LAST).env_steps < 2000) == (True, True, True)

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={port}"
    flags = "fit", "--run_dir=run", "--trainer.num_nodes=2", "--trainer.devices=1", "--trainer.strategy=ddp"
    nodes = [start(*flags, launcher=[*torchrun.split(), f"--node-rank={node}"]) for node in (0, 1)]
    assert "Finished at 2,000 steps" in "".join(map(finish, nodes))
    assert same(lit_rl.load(LAST), lit_rl.load("whole/checkpoints/last.ckpt"))
    assert rows("run") == rows("whole")


@pytest.mark.slow
def test_a_crash_on_one_rank_ends_both_and_names_the_environment():
    Path("flaky.py").write_text(
        "import os\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Flaky(CartPoleEnv):\n"
        "    def step(self, action):\n"
        "        assert os.environ['LOCAL_RANK'] == '0'\n"
        "        return super().step(action)\n"
    )
    job = start(*JOB, "--trainer.devices=2", "--data.env=flaky:Flaky")
    assert "while stepping flaky:Flaky" in finish(job)
    assert job.returncode != 0
    assert RunDir("lightning_logs/version_0").status()["state"] in ("failed", "killed")

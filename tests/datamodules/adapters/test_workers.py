"""Worker processes start from any script, and never outlive their run."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest

from helpers import always, collector
from lit_rl_datamodules.adapters import reaper
from toys import Counter

SCRIPT = """
import dataclasses
import multiprocessing
import gymnasium as gym
from lit_rl import EnvDataModule

print("started", flush=True)

@dataclasses.dataclass
class Level:
    size: OnlyForTypeCheckers = 1

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    level: OnlyForTypeCheckers = None

    def reset(self, *, seed: OnlyForTypeCheckers = None, options=None):
        super().reset(seed=seed)
        return 1, {}

if __name__ == "__main__":
    gym.register("Mine-v0", Mine, disable_env_checker=True)  # it would evaluate the annotations

for method in ("forkserver", "spawn"):
    multiprocessing.set_start_method(method, force=True)
    data = EnvDataModule(lambda: gym.make("Mine-v0"), num_envs=2, num_workers=1, eval_episodes=0)
    data.setup("fit")
    data.train_envs.reset(0)
    data.train_envs.set_attr("level", Level())
    print(data.train_envs.seen[0].tolist(), type(data.get_attr("level")[0]) is Level, flush=True)
    data.teardown("fit")
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_with_either_way_of_starting():
    Path("script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=180)
    assert (result.stdout, result.stderr) == ("started\n" + "[1, 1] True\n" * 2, "")


def test_other_threads_cause_no_warning():
    (thread := threading.Thread(target=(done := threading.Event()).wait)).start()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            collector(Counter, num_workers=1).envs.close()
    finally:
        done.set()
        thread.join()
    assert not caught


class Hangs(Counter):
    """It starts a simulator, and then never gives Python's lock back."""

    def step(self, action):
        simulator = subprocess.Popen(["sleep", "600"])
        Path(f"{os.getpid()}-{simulator.pid}.pids").touch()
        re.fullmatch("(a*)*b", "a" * 99)


def hung(count):
    deadline = time.monotonic() + 60
    while len(files := list(Path().glob("*.pids"))) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return [psutil.Process(int(pid)) for file in files for pid in file.stem.split("-")]


def ended(processes):
    """Whether they end by themselves. Any that does not is killed."""
    deadline = time.monotonic() + 20
    while (left := [each for each in processes if reaper.lives(each)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    reaper.end(left, 0)
    return not left


def test_hung_workers_are_ended_together_with_their_children():
    source, processes = collector(Hangs, num_workers=2), []

    def interrupt():
        processes.extend(hung(2))
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        source.collect(always(0), 1)
    source.envs.close()
    assert ended(processes)
    assert not multiprocessing.active_children()


def train():
    collector(Hangs, num_workers=2).collect(always(0), 1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_hung_workers_do_not_outlive_a_killed_run():
    (run := multiprocessing.get_context("fork").Process(target=train)).start()
    try:
        processes = [*hung(2), *psutil.Process(run.pid).children()]
    finally:
        run.kill()
    assert ended(processes)
    run.join()

"""Every timed run is a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

Result = dict[str, float]
HERE = Path(__file__).resolve().parent


def environment(cache: str, checkout: Path) -> dict[str, str]:
    """For a process that imports the lit_rl of `checkout`, and keeps what it compiles in the folder `cache`."""
    paths = os.pathsep.join(map(str, (HERE, checkout, checkout / "datamodules", checkout / "envs")))
    # The compiler keeps its precompiled headers in the temporary folder, so a cold start needs a new one.
    return os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache, "PYTHONPATH": paths}


def run(command: list[str], cache: str, checkout: Path = HERE.parent) -> tuple[float, str]:
    """The seconds that a command takes in the folder `cache` with the lit_rl of `checkout`, and what it prints."""
    started, variables = time.perf_counter(), environment(cache, checkout)
    done = subprocess.run(command, env=variables, cwd=cache, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return time.perf_counter() - started, done.stdout


def run_script(
    script: str, arguments: list[str], cache: str, python: str = sys.executable, checkout: Path = HERE.parent
) -> Result:
    """The JSON that a script here prints last, and its `seconds`."""
    seconds, output = run([python, str(HERE / script), *arguments], cache, checkout)
    result: Result = json.loads(output.splitlines()[-1]) | {"seconds": seconds}
    print(*arguments, {key: float(f"{value:.4g}") for key, value in result.items()}, file=sys.stderr)
    return result

"""Every timed run is a process of its own."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

Result = dict[str, float]
HERE = Path(__file__).resolve().parent


def machine() -> str:
    """The processor and its vector extensions, on which the ratios depend."""
    text = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    facts = dict(re.findall(r"(?m)^(model name|cpu family|model|flags|Features)\s*: (.*)$", text))
    name = facts.get("model name", platform.processor() or platform.machine())
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    flags = facts.get("flags", facts.get("Features", "")).split()
    vectors = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve") if flag in flags]
    return f"{os.process_cpu_count()} cores of {name} with {', '.join(vectors) or 'unknown vector extensions'}"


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

import os
import subprocess
import sys

import pytest

from lit_rl_datamodules.support.cores import confine


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems place processes themselves.")
def test_a_process_gets_its_share_of_the_cores_if_there_are_enough():
    cores = sorted(os.sched_getaffinity(0))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        confine(process.pid, 0, len(cores) + 1)
        assert sorted(os.sched_getaffinity(process.pid)) == cores
        confine(process.pid, len(cores) - 1, len(cores))
        assert sorted(os.sched_getaffinity(process.pid)) == cores[-1:]
    assert sorted(os.sched_getaffinity(0)) == cores

"""Kills given processes when the current process exits, even by SIGKILL."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# End of file on standard input means that the parent has exited. psutil does not signal a reused process id.
_REAPER_SCRIPT = """
import contextlib, sys, psutil
processes = []
for pid in sys.argv[1:]:
    with contextlib.suppress(psutil.NoSuchProcess):
        processes.append(psutil.Process(int(pid)))
sys.stdin.read()
for process in processes:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
"""


@contextmanager
def kill_on_parent_death(pids: list[int]) -> Iterator[None]:
    """Kill the processes in `pids` if this process dies within the block."""
    command = [sys.executable, "-P", "-c", _REAPER_SCRIPT, *map(str, pids)]
    # In a new session, the reaper does not receive the signals that the terminal sends to this process group.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()

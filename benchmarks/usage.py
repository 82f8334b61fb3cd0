"""What a server uses: CPU time and memory with its child processes', and the first GPU. With no GPU, those are NaN."""

import math
import shutil
import statistics
import subprocess
import time
from contextlib import suppress

import psutil

_IDLE_CORES, _IDLE_CORES_PER_PROCESS = 0.3, 0.045
"""LitServe's processes poll, even with nothing to do."""
_POLL_SECONDS, _MAX_POLLS = 0.2, 25


def cpu_seconds(process: psutil.Process) -> float:
    """With the time of the children that have ended."""
    return float(sum(sum(each.cpu_times()[:4]) for each in _family(process)))


def host_megabytes(process: psutil.Process) -> float:
    """The proportional set size, which counts a page once however many processes share it."""
    return float(sum(each.memory_full_info().pss for each in _family(process)) / 1e6)


def wait_until_idle(process: psutil.Process) -> None:
    idle_cores = max(_IDLE_CORES, _IDLE_CORES_PER_PROCESS * len(_family(process)))
    for _ in range(_MAX_POLLS):
        before = cpu_seconds(process)
        time.sleep(_POLL_SECONDS)
        if cpu_seconds(process) - before < idle_cores * _POLL_SECONDS:
            return


def settled_gpu_megabytes() -> float:
    """Waits for a server that was stopped to give its memory back."""
    megabytes = gpu_megabytes()
    while not math.isnan(before := megabytes):
        time.sleep(2 * _POLL_SECONDS)
        if (megabytes := gpu_megabytes()) >= before:
            break
    return megabytes


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None


def gpu_megabytes() -> float:
    return _query_gpu("memory.used") * 2**20 / 1e6


def gpu_percent_over(seconds: int) -> float:
    """The share of the time in which a kernel ran. It is sampled each second, as nvidia-smi averages over up to one."""
    samples, start = [], time.monotonic()
    for second in range(1, seconds):
        time.sleep(max(0, start + second + 0.2 - time.monotonic()))
        samples.append(_query_gpu("utilization.gpu"))
    return statistics.median(samples or [math.nan])


def _query_gpu(field: str) -> float:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    with suppress(FileNotFoundError, ValueError):  # it prints [N/A] for what it cannot tell
        return float(subprocess.run(command, capture_output=True, text=True, check=False).stdout)
    return math.nan


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [each for each in [process, *process.children(recursive=True)] if each.status() != psutil.STATUS_ZOMBIE]

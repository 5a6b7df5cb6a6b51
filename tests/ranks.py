"""Run a module-level function on real ranks: gloo on loopback, or NCCL where there is a GPU.

    def total(value):
        ring = ringflash.Ring()
        ...

    results = ranks.run(4, total, 1.5)  # one result per rank; raises if any rank does

torch.distributed is started before the function runs, as torchrun and `Ring` would start it.
Arguments and results are pickled. Ranks live on between calls, so leave no patches behind in them,
or use `with ranks.Pool(4) as pool` for ranks of your own.
"""

import atexit
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import time
import traceback

import psutil
import torch
import torch.distributed as dist

# Seconds for one call, first imports and compilations included. On a GPU, fla's first call tunes for minutes.
TIMEOUT = 800 if torch.cuda.is_available() else 240
_MOST_IDLE_BYTES = 3 << 30  # of one test process's shared ranks
_MOST_THREADS = 128 if torch.cuda.is_available() else 16  # of a rank. Each gloo group has one that polls.

# Forking from a server that has imported torch makes a new pool cheap. Nothing that could touch
# CUDA may be imported there.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"] if torch.cuda.is_available() else ["tests.preloaded"])
_pools = {}


class RankLostError(Exception):
    """Stands for the outcome of a rank that died or did not answer."""


def run(size, function, *args, timeout=TIMEOUT, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`; raises the first failure."""
    return _shared_pool(size).run(function, *args, timeout=timeout, **kwargs)


def outcomes(size, function, *args, timeout=TIMEOUT, **kwargs):
    """Each rank's result, or the exception that it raised."""
    return _shared_pool(size).outcomes(function, *args, timeout=timeout, **kwargs)


class Pool:
    """Fresh ranks. With `start=False` the function finds torchrun's variables and nothing begun."""

    def __init__(self, size, *, start=True, environment=None):
        self.healthy = True
        self._store = loopback_store()
        self._pipes, self.processes = [], []
        for rank in range(size):
            variables = {**os.environ, **_torchrun_variables(rank, size, self._store.port)}
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, variables | (environment or {}), start))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def run(self, function, *args, timeout=TIMEOUT, **kwargs):
        # Once a rank has failed, the others are probably waiting for it.
        results, failures = self._call((function, args, kwargs), timeout, grace=2)
        if failures:
            raise failures[0]
        return results

    def outcomes(self, function, *args, timeout=TIMEOUT, grace=20, **kwargs):
        """After the first failure, the other ranks get `grace` more seconds."""
        return self._call((function, args, kwargs), timeout, grace)[0]

    def send(self, function, *args):
        """Start a function that is to end the ranks, and do not wait for them."""
        self._send((function, args, {}))

    def _send(self, job):
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps(job))

    def _call(self, job, timeout, grace):
        self._send(job)
        results, failures = [None] * len(self._pipes), []
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + timeout
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(waiting), left):
                rank = waiting.pop(pipe)
                failed, results[rank] = _receive(pipe, rank)
                if failed:
                    failures.append(results[rank])
                    deadline = min(deadline, time.monotonic() + grace)
        for rank in waiting.values():
            results[rank] = RankLostError(f"rank {rank} did not answer in time")
            failures.append(results[rank])
        self.healthy = self.healthy and not failures
        return results, failures

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self.healthy, self.processes, self._pipes = False, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _shared_pool(size):
    if size in _pools and not _pools[size].healthy:
        _pools.pop(size).close()
    if size not in _pools:
        _pools[size] = Pool(size)
    return _pools[size]


@atexit.register
def close_pools():
    """End the shared ranks, as before a test that needs all of the GPU's memory."""
    while _pools:
        _pools.popitem()[1].close()


def trim_pools():
    """End the pools that would slow later tests. Ranks keep their imports, memory and process groups."""
    for size in [size for size, pool in _pools.items() if max(map(_threads, pool.processes)) > _MOST_THREADS]:
        _pools.pop(size).close()
    held = {size: sum(map(_private_bytes, pool.processes)) for size, pool in _pools.items()}
    while sum(held.values()) > _MOST_IDLE_BYTES:
        del held[size := max(held, key=held.get)]
        _pools.pop(size).close()


def _threads(process):
    return psutil.Process(process.pid).num_threads() if process.is_alive() else 0


def _private_bytes(process):
    return psutil.Process(process.pid).memory_full_info().uss if process.is_alive() else 0


def loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )


def _torchrun_variables(rank, size, port):
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "OMP_NUM_THREADS": 1,
    }
    return {name: str(value) for name, value in variables.items()}


def _receive(pipe, rank):
    try:
        return pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        return True, RankLostError(f"rank {rank} died")


def _serve(pipe, variables, start):
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    from ringflash.distributed import bootstrap
    from ringflash.ring.plan import comm_schedule

    comm_schedule._STEP_COST = 0  # On a GPU, the tests' short shards would otherwise all take one step.

    if start:
        bootstrap.initialize()
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        pipe.send_bytes(_answer(request))
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def _answer(request):
    try:
        function, args, kwargs = pickle.loads(request)
        return pickle.dumps((False, function(*args, **kwargs)))
    except BaseException as error:
        report = f"On rank {os.environ['RANK']}:\n{traceback.format_exc()}"
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(f"{type(error).__name__}: {error}")
        copy.add_note(report)
        return pickle.dumps((True, copy))

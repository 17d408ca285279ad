"""`backend="ray"`: the same workers as actors, with blocks carried by Ray's object store."""

import atexit
import contextlib
import math
import os
import pickle
import sys
import threading
import time
from typing import Any

import numpy as np

from genloader.errors import WorkerError
from genloader.extras import require
from genloader.pipeline.draws import seed_globals
from genloader.pipeline.failures import Failure
from genloader.runtime.backends import shipping
from genloader.runtime.backends.environment import Outbox, worker_variables
from genloader.runtime.backends.stacks import stack_in_dump, stack_of_thread
from genloader.runtime.messages import IDLE, Block, Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Lost, Pool
from genloader.runtime.worker import Worker
from genloader.stream.rows import aligned_copy

ray = require("ray", "ray")

# Less than a core, so that a validation loader fits beside the training one, and a lost node's actors fit on the rest.
_CPUS = 0.25
PLACEMENT_S = 15.0
_SHARED_FROM = 32 << 20  # bytes. The source's smaller arrays are copied, since those in the store are read-only.


def cluster_cores() -> int:
    """Connects if need be. Ray is never started or shut down from here."""
    if not ray.is_initialized():
        if not os.environ.get("RAY_ADDRESS"):
            raise RuntimeError(
                "backend='ray' needs a Ray cluster. Call ray.init() first, or start one with `ray start --head` "
                "and set RAY_ADDRESS to the address that it prints."
            )
        ray.init(address=os.environ["RAY_ADDRESS"])
    return int(ray.cluster_resources().get("CPU", 0))


def ray_pool(job: Job, workers: int, timeout_s: float | None, notices: Notices) -> Pool:
    if workers > (cores := cluster_cores()):
        raise ValueError(f"workers={workers}, but the Ray cluster has {cores} CPUs. Lower workers, or add nodes.")
    stored = ray.put(_packed(*shipping.dump_job(job)))
    pool = Pool([_ActorLink(number, stored, job.name, notices) for number in range(workers)], job, timeout_s, notices)
    atexit.register(pool.close)  # runs before Ray's own, after which our threads must not call it
    pool.resources.callback(atexit.unregister, pool.close)
    return pool


def _node_for(worker: int) -> str:
    """Workers go round the living nodes, to each in proportion to its CPUs."""
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    places = sorted((n / count, node) for node, count in cpus.items() for n in range(math.ceil(count)))
    return places[worker % len(places)][1] if places else next(iter(cpus))


def _packed(body: bytes, buffers: list[memoryview]) -> tuple[bytes, list[np.ndarray]]:
    return body, [np.frombuffer(buffer, np.uint8) for buffer in buffers]


def _unpacked(packed: tuple[bytes, list[np.ndarray]], copy_below: int = sys.maxsize) -> Any:
    return pickle.loads(packed[0], buffers=[aligned_copy(a) if a.nbytes < copy_below else a for a in packed[1]])


@ray.remote(num_cpus=0)
class _Witness:
    """Is told each step of a retry, since an actor that dies takes its own record along."""

    latest = IDLE

    def record(self, step: int) -> None:
        self.latest = step

    def step(self) -> int:
        return self.latest


class _Witnessed(list):
    def __init__(self, witness: Any) -> None:
        super().__init__([IDLE])
        self._witness = witness

    def __setitem__(self, index: Any, step: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._witness.record.remote(step))


@ray.remote(num_cpus=_CPUS, concurrency_groups={"watch": 1})
class _Actor:
    def __init__(self, paths: list[str], folder: str) -> None:
        sys.path += [path for path in paths if path not in sys.path]
        with contextlib.suppress(OSError):
            os.chdir(folder)
        self._outbox = Outbox(takes_prints=True)
        self._worker: Worker | None = None
        self._thread = 0

    def start(self, job: Any, name: str) -> Any:
        self._thread = threading.get_ident()
        try:
            self._worker = Worker(_unpacked(job, copy_below=_SHARED_FROM), seed_globals)
        except (Exception, SystemExit) as error:
            return self._reply(Failure.of(error, f"the unpickling of {name} on Ray"))
        return self._reply(self._worker.setup())

    def answer(self, request: Any, witness: Any) -> Any:
        assert self._worker
        self._worker.progress = _Witnessed(witness) if witness else [IDLE]
        return self._reply(self._worker.answer(_unpacked(request)))

    @ray.method(concurrency_group="watch")
    def step(self) -> int:
        return self._worker.progress[0] if self._worker else IDLE

    @ray.method(concurrency_group="watch")
    def where(self) -> str:
        return stack_of_thread(self._thread)

    def _reply(self, result: Any) -> Any:
        return _packed(*shipping.dumps((result, self._outbox.empty())))


class _ActorLink(Link):
    def __init__(self, number: int, job: Any, name: str, notices: Notices) -> None:
        self._number, self._job, self._name, self._notices = number, job, name, notices
        self._actor: Any = None
        self._witness: Any = None
        self._is_ready = self._is_killed = False

    def call(self, request: Request) -> Block:
        packed = _packed(*shipping.dump_request(request))
        _check_connected()
        try:
            if not self._is_ready:
                self._start()
            block = self._result(self._actor.answer.remote(packed, self._witness))
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError) as error:
            step = _asked(self._witness, "step") if self._is_ready else IDLE
            self._drop_actor()
            if step is None and ray.is_initialized():
                self._witness = _Witness.remote()  # type: ignore[attr-defined]
            raise Lost(f"and Ray says: {error}", step, from_outside=step is None) from None
        self._witness = None
        return block

    def step(self) -> int | None:
        return _asked(self._witness or self._actor, "step") if self._is_ready else IDLE

    def where(self) -> str:
        return _asked(self._actor, "where") or stack_in_dump("")

    def kill(self) -> None:
        self._is_killed = True

    def close(self) -> None:
        self._drop_actor()
        self._job = self._witness = None

    def _start(self) -> None:
        self._is_killed = False
        # Ray's own spreading can put a whole pool on one node, so it is only the second choice.
        preferred = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(_node_for(self._number), soft=True)
        patience_s = PLACEMENT_S
        while not (self._is_placed(preferred, PLACEMENT_S) or self._is_placed("SPREAD", patience_s)):
            patience_s *= 4  # there is room, so the node may just be slow to start an actor
            if ray.available_resources().get("CPU", 0) < _CPUS:
                raise WorkerError(
                    "Ray could not place a worker, as all CPUs are taken. "
                    "Close other loaders or jobs, lower workers, or add nodes."
                )
        self._result(self._actor.start.remote(self._job, self._name))
        self._is_ready = True

    def _is_placed(self, strategy: Any, patience_s: float) -> bool:
        options = {"scheduling_strategy": strategy, "runtime_env": {"env_vars": worker_variables()}}
        self._actor = _Actor.options(**options).remote(sys.path, os.getcwd())  # type: ignore[attr-defined]
        placed, deadline = self._actor.step.remote(), time.monotonic() + patience_s
        while not self._is_done(placed):
            if time.monotonic() > deadline:
                self._drop_actor()
                return False
        return True

    def _is_done(self, future: Any) -> bool:
        _check_connected()
        if self._is_killed:
            raise ray.exceptions.RayActorError(error_msg="it was stopped.")
        return bool(ray.wait([future], timeout=0.2)[0])

    def _result(self, future: Any) -> Any:
        while not self._is_done(future):
            pass
        result, notices = _unpacked(ray.get(future))
        for notice in notices:
            self._notices.add(notice)
        if isinstance(result, Failure):
            self._drop_actor()
            raise result.error
        return result

    def _drop_actor(self) -> None:
        actor, self._actor, self._is_ready = self._actor, None, False
        if actor and ray.is_initialized():
            with contextlib.suppress(Exception):  # it may belong to a Ray that has since been replaced
                ray.kill(actor)


def _check_connected() -> None:
    if not ray.is_initialized():  # any other call would start a Ray of its own
        raise WorkerError("Ray was shut down while the loader was using it.")


def _asked(actor: Any, method: str) -> Any:
    """None if the actor is gone, or user code holds its GIL."""
    with contextlib.suppress(ray.exceptions.RayError):
        if actor and ray.is_initialized():
            return ray.get(getattr(actor, method).remote(), timeout=2)
    return None

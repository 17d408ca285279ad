"""`backend="ray"`: the same workers as actors, with their replies carried by Ray's object store."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from typing import Any

import numpy as np

from genloader.backends.diagnosis import stack_in_dump, stack_of_thread
from genloader.backends.host import Host, pickle_request, shipment_of
from genloader.errors import WorkerError
from genloader.extras import require
from genloader.pipeline.seeding import GlobalSeeder
from genloader.runtime.messages import Job, Reply, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Lost, Pool
from genloader.runtime.progress import IDLE
from genloader.runtime.surroundings import Surroundings, worker_variables
from genloader.snapshot.pickling import Pickled, Shipment
from genloader.stream.rows import aligned_copy, aligned_empty

ray = require("ray", "ray")

# Less than a core, so that a validation loader fits beside the training one, and a lost node's actors fit on the rest.
_CPUS = 0.25
PLACEMENT_S = 15.0
GROWTH_S = 300.0  # for an autoscaler to add nodes
_SHARED_FROM = 32 << 20  # bytes. The source's smaller arrays are copied, since those in the store are read-only.


def default_workers() -> int:
    return max(1, _cluster_cores())


def _cluster_cores() -> int:
    """Connects if need be. Ray is never started or shut down from here."""
    if not ray.is_initialized():
        if not os.environ.get("RAY_ADDRESS"):
            raise RuntimeError(
                "backend='ray' needs a Ray cluster. Call ray.init() first, or start one with `ray start --head` "
                "and set RAY_ADDRESS to the address that it prints."
            )
        ray.init(address=os.environ["RAY_ADDRESS"])
    return int(ray.cluster_resources().get("CPU", 0))


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    if workers > _cluster_cores():
        _wait_for_cores(workers, notices)
    shipment, pickled = shipment_of(job)
    stored = [ray.put(_for_store(pickled))]  # It is in a list, or Ray would fetch it for every call.
    surroundings = Surroundings.now()._replace(variables={})  # They may be secret, and Ray's nodes have their own.
    links = [_ActorLink(number, (job.name, surroundings, stored), shipment, notices) for number in range(workers)]
    pool = Pool(links, job, notices, shipment)
    pool.resources.callback(stored.clear)
    atexit.register(pool.close)  # runs before Ray's own, after which our threads must not call it
    pool.resources.callback(atexit.unregister, pool.close)
    return pool


def _wait_for_cores(workers: int, notices: Notices) -> None:
    """They have to be asked for, as actors that reserve less than a core would not show an autoscaler the need."""

    def lack() -> str:
        return f"workers={workers}, but the Ray cluster has {_cluster_cores()} CPUs"

    notices.warn(f"{lack()}. Waiting up to {GROWTH_S:g} s for it to grow.")
    notices.show()
    request, deadline = require("ray.autoscaler.sdk", "ray").request_resources, time.monotonic() + GROWTH_S
    request(num_cpus=workers)
    try:
        while workers > _cluster_cores():
            if time.monotonic() > deadline:
                raise ValueError(f"{lack()} after {GROWTH_S:g} s. Lower workers, or add nodes.")
            time.sleep(0.2)
            _check_connected()
    finally:
        if ray.is_initialized():
            request(num_cpus=0)  # or the nodes would stay for good


def _node_for(worker: int) -> str:
    """Workers go round the living nodes, to each in proportion to its CPUs."""
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    places = sorted((n / count, node) for node, count in cpus.items() for n in range(math.ceil(count)))
    return places[worker % len(places)][1] if places else next(iter(cpus))


def _for_store(pickled: Pickled) -> Pickled:
    return Pickled(pickled.body, [np.frombuffer(buffer, np.uint8) for buffer in pickled.buffers])


def _from_store(stored: Pickled, copy_below: int = sys.maxsize) -> Pickled:
    return Pickled(stored.body, [aligned_copy(one) if one.nbytes < copy_below else one for one in stored.buffers])


@ray.remote(num_cpus=0)
class _Witness:
    """Is told the progress of a retry, since an actor that dies takes its own record along."""

    latest = IDLE

    def record(self, progress: int) -> None:
        self.latest = progress

    def progress(self) -> int:
        return self.latest


class _Witnessed(list):
    def __init__(self, witness: Any) -> None:
        super().__init__([IDLE])
        self._witness = witness

    def __setitem__(self, index: Any, progress: Any) -> None:
        super().__setitem__(index, progress)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._witness.record.remote(progress))


@ray.remote(num_cpus=_CPUS, concurrency_groups={"watch": 1})
class _Actor:
    def __init__(self, name: str, surroundings: Surroundings, job: list) -> None:
        self._host, self._job = Host(name, surroundings, GlobalSeeder(), takes_prints=True), job[0]
        self._progress, self._thread = [IDLE], 0

    def answer(self, request: Pickled, witness: Any) -> Pickled:
        self._progress, self._thread = _Witnessed(witness) if witness else [IDLE], threading.get_ident()
        return _for_store(self._host.answer(self._fetch_job, _from_store(request), self._progress, aligned_empty))

    @ray.method(concurrency_group="watch")
    def progress(self) -> int:
        return self._progress[0]

    @ray.method(concurrency_group="watch")
    def where(self) -> str:
        return stack_of_thread(self._thread)

    def _fetch_job(self) -> Pickled:
        return _from_store(ray.get(self._job), copy_below=_SHARED_FROM)


class _ActorLink(Link):
    def __init__(self, number: int, actor_arguments: tuple, shipment: Shipment, notices: Notices) -> None:
        self._number, self._actor_arguments, self._shipment, self._notices = number, actor_arguments, shipment, notices
        self._actor: Any = None
        self._witness: Any = None
        self._is_ready = self._is_killed = False

    def call(self, request: Request) -> Reply:
        packed = _for_store(pickle_request(self._shipment, request))
        _check_connected()
        try:
            if not self._is_ready:
                self._start()
            reply = self._actor.answer.remote(packed, self._witness)
            while not self._is_done(reply):
                pass
            answer = _from_store(ray.get(reply))
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError) as error:
            progress = _asked(self._witness, "progress") if self._is_ready else IDLE
            self._drop_actor()
            if progress is None and ray.is_initialized():
                self._witness = _Witness.remote()  # type: ignore[attr-defined]
            raise Lost(f"and Ray says: {error}", progress, from_outside=progress is None) from None
        self._witness = None
        return answer.load()

    def progress(self) -> int | None:
        return _asked(self._witness or self._actor, "progress") if self._is_ready else IDLE

    def where(self) -> str:
        return _asked(self._actor, "where") or stack_in_dump("")

    def kill(self) -> None:
        self._is_killed = True

    def close(self) -> None:
        self._drop_actor()
        self._witness = None

    def _start(self) -> None:
        self._is_killed = False
        # Ray's own spreading can put a whole pool on one node, so it is only the second choice.
        preferred = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(_node_for(self._number), soft=True)
        patience_s = PLACEMENT_S
        while not self._is_placed(preferred, PLACEMENT_S):
            if is_full := ray.available_resources().get("CPU", 0) < _CPUS:  # an autoscaler sees the waiting actor
                self._notices.warn(f"All CPUs of the Ray cluster are taken. Waiting up to {GROWTH_S:g} s for one.")
            if self._is_placed("SPREAD", GROWTH_S if is_full else patience_s):
                break
            patience_s *= 4  # if there is room, the node may just be slow to start an actor
            if is_full and ray.available_resources().get("CPU", 0) < _CPUS:
                raise WorkerError(
                    f"Ray could not place a worker in {GROWTH_S:g} s, as all CPUs are taken. "
                    "Close other loaders or jobs, lower workers, or add nodes."
                )
        if self._witness:  # whose silence while it starts would be taken for a stuck item
            started = self._witness.progress.remote()
            while not self._is_done(started):
                pass
        self._is_ready = True

    def _is_placed(self, strategy: Any, patience_s: float) -> bool:
        options = {"scheduling_strategy": strategy, "runtime_env": {"env_vars": worker_variables()}}
        self._actor = _Actor.options(**options).remote(*self._actor_arguments)  # type: ignore[attr-defined]
        placed, deadline = self._actor.progress.remote(), time.monotonic() + patience_s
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

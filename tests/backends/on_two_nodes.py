"""Run by `in_a_ray_cluster.py`, inside the isolation that Ray needs."""

import itertools
import os
import signal
import time
import warnings
from pathlib import Path

import psutil
import pytest
from support import INT, Does, Draws, Fails, Numbers, Refused, epochs, eventually, flat, frozen, log, logged, run_script

import genloader as gl

if not os.environ.get("GENLOADER_ISOLATED") or any(s.isup for name, s in psutil.net_if_stats().items() if name != "lo"):
    pytest.skip("runs only through in_a_ray_cluster.py", allow_module_level=True)

import ray
import ray.autoscaler.sdk
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 2, "object_store_memory": 200 << 20}
COUNTS = [900, 1, 0, 3000, 20] * 4


def test_without_a_cluster_it_says_how_to_start_one():
    with pytest.raises(RuntimeError, match="ray start --head"):
        list(gl.Batches(Numbers(), backend="ray"))
    assert not ray.is_initialized()


@pytest.fixture(scope="module")
def cluster():
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    os.environ.update(RAY_health_check_period_ms="500", RAY_health_check_initial_delay_ms="0")  # to miss a node soon
    os.environ.update(RAY_worker_niceness="0")  # by default they give way, and starve beside the other tests
    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    cluster.add_node(**NODE)
    ray.init(address=cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def test_the_same_bytes_and_a_state_from_another_back_end(cluster):
    options = {
        "shuffle": True,
        "buckets": [3],
        "batch_transforms": [gl.Map(lambda a, b, c, rng: (a, b + rng.random(), c))],
    }
    expected = epochs(Draws(COUNTS), 100, workers=0, count=2, **options)
    local = gl.Batches(Draws(COUNTS), 100, workers=0, **options)
    list(itertools.islice(local, 70))
    with gl.Batches(Draws(COUNTS), 100, workers=2, backend="ray", **options) as batches:
        assert [frozen(batches), frozen(batches)] == expected
        batches.load_state_dict(local.state_dict())
        assert frozen(batches) == expected[0][70:]
    assert ray.is_initialized()
    assert eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_ray_address_large_arrays_and_a_quiet_exit(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    code = """
        import numpy as np, genloader as gl
        data = np.arange(40 << 17).reshape(40, -1)
        batches = gl.Batches(gl.sources.Arrays(data), 8, backend="ray", workers=1)
        print((np.concatenate(list(batches)) == data).all(), next(iter(batches)).flags.writeable)
    """
    out, err = run_script(tmp_path, code)
    assert out.endswith("True True\n")
    assert "Traceback" not in err


def test_an_error_keeps_its_type(cluster):
    with pytest.raises(Refused, match="item 50"), gl.Batches(Fails(), backend="ray", workers=1) as batches:
        list(batches)


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_items_that_raise_crash_or_hang_are_skipped_alone(cluster):
    def misbehaves(item):
        {10: lambda: 1 / 0, 25: os.abort, 70: lambda: time.sleep(1000)}.get(item, int)()

    # The timeout has to outlast the start of the actor that witnesses a retry, on a busy machine too.
    with gl.Batches(Does(misbehaves), backend="ray", workers=2, on_error="skip", timeout_s=10) as batches:
        assert flat(batches) == [n for n in range(100) if n not in (10, 25, 70)]
    raised, crashed, hung = (reason for _, reason in batches.skipped)
    assert "ZeroDivisionError" in raised
    assert "its worker died" in crashed
    assert "time.sleep(1000)" in hung


def test_more_than_the_cluster_can_place_gives_a_message(cluster, monkeypatch):
    monkeypatch.setattr("genloader.backends.ray.GROWTH_S", 0.5)
    with (
        pytest.warns(gl.GenloaderWarning, match=r"Waiting up to 0\.5 s for it to grow"),
        pytest.raises(ValueError, match=r"the Ray cluster has 4 CPUs after 0\.5 s"),
    ):
        list(gl.Batches(Numbers(), backend="ray", workers=5))
    monkeypatch.setattr("genloader.backends.ray.PLACEMENT_S", 0.5)
    everything = ray.util.placement_group([{"CPU": 2}] * 2)
    assert everything.wait(20)
    with (
        pytest.warns(gl.GenloaderWarning, match="All CPUs of the Ray cluster are taken"),
        pytest.raises(gl.WorkerError, match="could not place"),
        gl.Batches(Numbers(), backend="ray", workers=1) as batches,
    ):
        list(batches)
    monkeypatch.setattr("genloader.backends.ray.GROWTH_S", 60)
    monkeypatch.setattr(warnings, "showwarning", lambda *_: ray.util.remove_placement_group(everything))
    with gl.Batches(Numbers(), backend="ray", workers=1, timeout_s=5) as batches:
        assert flat(batches) == list(range(100))


def test_a_killed_actor_and_then_a_killed_node_change_no_byte(cluster, tmp_path):
    class Spread(Draws):
        def setup(self):
            log(tmp_path / "actors", f"{os.getpid()},{ray.get_runtime_context().get_node_id()}")

    # Rows are wide and few, as each one that a retry replays costs a call to Ray. Long items still take many blocks.
    wide = gl.Map(lambda a, b, c: (a, b.repeat(500)), (INT, gl.Field((1500,), "float64")))
    counts, options = [180, 1, 0, 600, 4] * 8, {"batch_size": 20, "shuffle": True, "shuffle_buffer": 416}
    seen = []
    with gl.Batches(Spread(counts).pipe(wide), backend="ray", workers=3, memory_limit=16 << 20, **options) as batches:
        for number, batch in enumerate(batches):
            seen.append(batch)
            if number == 30:
                assert eventually(lambda: len(logged(tmp_path / "actors")) == 3, 30)
                pids, nodes = zip(*(actor.split(",") for actor in logged(tmp_path / "actors")))
                assert len(set(nodes)) == 2
                os.kill(int(pids[0]), signal.SIGKILL)
            if number == 120:
                cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        passes = [frozen(seen)]
        while len(logged(tmp_path / "actors")) < 5 and len(passes) < 6:  # a lost actor is replaced when it is needed
            passes.append(frozen(batches))
    assert passes == epochs(Draws(counts).pipe(wide), count=len(passes), workers=0, **options)
    assert len(logged(tmp_path / "actors")) >= 5


def test_it_asks_for_more_cores_and_waits_until_the_cluster_has_grown(cluster, monkeypatch):
    cores = 2 * len(cluster.list_all_nodes())
    assert eventually(lambda: ray.cluster_resources()["CPU"] == cores, 30)  # as a test above removes a node
    asked, request = [], ray.autoscaler.sdk.request_resources

    def autoscale(num_cpus):
        request(num_cpus=num_cpus)
        asked.append(num_cpus)
        if num_cpus:
            cluster.add_node(wait=False, **NODE)

    monkeypatch.setattr(ray.autoscaler.sdk, "request_resources", autoscale)
    with (
        pytest.warns(gl.GenloaderWarning, match=rf"has {cores} CPUs\. Waiting up to 300 s"),
        gl.Batches(Numbers(), backend="ray", workers=cores + 1) as batches,
    ):
        assert flat(batches) == list(range(100))
    assert asked == [cores + 1, 0]

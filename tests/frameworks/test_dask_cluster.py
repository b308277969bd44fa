"""`sfda_numba.dask` on a cluster of local processes, which may die or run short of memory."""

import os

import dask
import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import Client, LocalCluster, WorkerPlugin

import sfda_numba
from sfda_numba.dask import attention, sfda
from tests.delta.cases import assert_close, assert_identical, problem
from tests.softmax.cases import arrays, assert_within, oracle

MEMORY_LIMIT = 640 * 2**20
# Long enough for a worker to start on a machine that is busy with other tests.
PATIENCE = 300


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {
        "temporary-directory": str(tmp_path_factory.mktemp("cluster")),
        "distributed.comm.timeouts.connect": "60s",
        # Workers would otherwise leave these in the environment of the process that starts them.
        "distributed.nanny.pre-spawn-environ": {},
    }
    with (
        dask.config.set(settings),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            host="127.0.0.1",
            dashboard_address=None,
            # A scheduler serves HTTP even with no dashboard, by default on a fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False, timeout=PATIENCE) as client:
        client.wait_for_workers(2, PATIENCE)
        yield client


def on_cluster(client, results):
    return [future.result(PATIENCE) for future in client.compute(list(results))]


def process_ids(client):
    return set(client.run(os.getpid).values())


class Crash(WorkerPlugin):
    """Ends the first worker to finish three tasks of a step, with no warning and no clean-up."""

    name = "crash"

    def __init__(self, step, record):
        self.step, self.record, self.count = step, record, 0

    def transition(self, key, start, finish, **_):
        if (key_split(key), start, finish) == (self.step, "executing", "memory"):
            self.count += 1
            if self.count == 3:
                try:
                    self.record.touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)


def lazy_sfda():
    arguments = problem(600, HV=4, N=3) | {"cu_seqlens": [0, 70, 70, 600]}
    lazy = arguments | {"v": da.from_array(arguments["v"], (1, 50, 2, -1))}
    return sfda(**lazy), lambda results: assert_close(results, sfda_numba.sfda(**arguments))


def lazy_attention():
    q, k, v = arrays(dtype=np.float32)
    lazy = da.from_array(q, (100, -1)), da.from_array(k, (25, -1)), v
    hidden = np.where(np.tri(len(q), len(k), len(k) - len(q)), 0, -np.inf)
    expected = oracle(q, k, v, 3, hidden)
    results = attention(*lazy, scale=3, causal="lower_right", return_lse=True)
    return results, lambda results: assert_within(results, expected, v, 1e-5)


@pytest.mark.parametrize(
    ("build", "step"), [(lazy_sfda, "sfda-carry"), (lazy_attention, "attention-merge")]
)
def test_a_worker_that_dies_partway_changes_no_bit(client, tmp_path, build, step):
    results, check = build()
    undisturbed = dask.compute(*results, scheduler="sync")
    check(undisturbed)
    before = process_ids(client)
    client.register_plugin(Crash(step, tmp_path / "crashed"))
    with dask.config.set({"optimization.fuse.active": False}):  # fused tasks have other names
        assert_identical(on_cluster(client, results), undisturbed)
    client.wait_for_workers(2, PATIENCE)
    client.unregister_worker_plugin(Crash.name)
    assert len(before - process_ids(client)) == 1


def test_an_error_reaches_the_client_with_its_place(client):
    arguments = problem()
    arguments["log_decay"][0, 17] = 0.5
    arguments["q"] = da.from_array(arguments["q"], (1, 5, -1, -1))
    _, state = sfda(**arguments, backend="reference")
    with pytest.raises(ValueError, match=r"(?s)log_decay has the positive entry 0.5.* token 15"):
        on_cluster(client, [state])


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """An array in memory-mapped files, which is larger than any worker may grow."""
    folder, rows = tmp_path_factory.mktemp("stack"), 2**16
    x = da.random.default_rng(0).random((96 * rows, 32), np.float32, chunks=(rows, -1)) - 0.5
    with dask.config.set(scheduler="sync"):
        da.to_npy_stack(folder, x)
    assert x.nbytes > MEMORY_LIMIT
    yield da.from_npy_stack(folder, mmap_mode="r")
    for path in folder.iterdir():
        path.unlink()


def blocks_of(x):
    return (block.compute(scheduler="sync") for block in x.to_delayed().ravel())


def test_sfda_on_files_larger_than_a_workers_memory(client, mapped):
    # Writes this weak are remembered over many blocks, so a state that isn't carried shows.
    options, state, samples = {"log_decay": None, "beta": 1e-4, "normalize": True}, None, []
    for x in blocks_of(mapped):
        assert isinstance(x, np.memmap)
        output, state = sfda_numba.sfda(x, x, x, initial_state=state, workers=1, **options)
        samples.append(output[::1024].copy())
    sfda_numba.chunk_summary(x[:64].astype(float), x[:64], None, 0)  # compile it here, just once

    before = process_ids(client)
    output, final = sfda(mapped, mapped, mapped, **options)
    sampled = output.map_blocks(lambda x: x[::1024].copy(), chunks=(64, 32), dtype=output.dtype)
    assert_close(on_cluster(client, [sampled, final]), [np.concatenate(samples), state])
    assert process_ids(client) == before  # a worker that outgrows its limit is replaced


def test_attention_on_files_larger_than_a_workers_memory(client, mapped):
    q = np.random.default_rng(1).standard_normal((4, 32), np.float32)
    total, weighted = 0, 0
    for x in blocks_of(mapped):
        keys = x.astype(float)
        weights = np.exp(2 * np.einsum("nd,md->nm", q.astype(float), keys))
        total += weights.sum(axis=1)
        weighted += np.einsum("nm,md->nd", weights, keys)
    sfda_numba.attention(q, x, x, scale=2, return_lse=True)  # compile it here, just once

    before = process_ids(client)
    results = on_cluster(client, attention(q, mapped, mapped, scale=2, return_lse=True))
    assert_within(results, (weighted / total[:, None], np.log(total)), x, 1e-5)
    assert process_ids(client) == before

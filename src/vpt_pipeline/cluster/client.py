"""Connect to a Dask scheduler, or start a local cluster."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask
from distributed import Client, LocalCluster

from vpt_pipeline.config.resources import get_cpu_count
from vpt_pipeline.errors import VptError, summarize_error

WORKER_RESTART_TIMEOUT_SECONDS = 120
# By default Dask permanently closes a worker that is absent 15 s after any worker death, even if it is restarting.
WORKER_RESTART_CONFIG = {"distributed.deploy.lost-worker-timeout": "3650 days"}
WORKER_START_FAILURE_MESSAGE = (
    "The Dask workers died while starting, possibly for lack of memory. "
    "Finished results are saved; rerun the command to resume."
)

_NO_HTTP_ROUTES_CONFIG: dict[str, list[str]] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_WORKER_POLL_INTERVAL_SECONDS = 0.5


def get_cores_per_worker(worker_count: int) -> int:
    """Return the available cores divided evenly among `worker_count` local workers, and at least 1."""
    return max(1, get_cpu_count() // worker_count)


@contextmanager
def open_dask_client(
    scheduler_address: str | None,
    worker_count: int,
    cores_per_worker: int | None = None,
    allowed_failures: int | None = None,
) -> Iterator[Client]:
    """Yield a client of the scheduler at `scheduler_address`, or of a new local cluster if that is None.

    The other parameters configure the local cluster. `cores_per_worker` defaults to an even division of the cores.
    `allowed_failures` is the number of worker deaths after which a task is still retried.
    """
    logging.getLogger("distributed").setLevel(logging.ERROR)  # importing distributed sets the level to INFO
    if scheduler_address:
        try:
            client = Client(scheduler_address)
        except (OSError, ValueError) as error:
            raise VptError(f"Cannot connect to the Dask scheduler at {scheduler_address}: {error}") from None
        with client:
            yield client
        return

    variables = {
        # `silence_logs` has no effect if the program configures logging before it imports Dask, as `kedro` does.
        "DASK_LOGGING__DISTRIBUTED": "critical",
        "OMP_NUM_THREADS": str(cores_per_worker or get_cores_per_worker(worker_count)),
    }
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({**_NO_HTTP_ROUTES_CONFIG, **WORKER_RESTART_CONFIG}))
        stack.enter_context(_set_environment(variables))
        cluster = stack.enter_context(_start_local_cluster(worker_count, allowed_failures))
        with Client(cluster) as client, _monitor_workers(cluster, client):
            yield client


def _start_local_cluster(worker_count: int, allowed_failures: int | None) -> LocalCluster:
    """Start a cluster that only this process can use.

    A scheduler executes arbitrary code, so it listens on loopback and requires this process's TLS certificate. Its HTTP
    server is unauthenticated and cannot be disabled, so the caller must remove its routes.
    """
    try:
        return LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            protocol="tls://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False, "allowed_failures": allowed_failures},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            env={"TQDM_DISABLE": "1"},
        )
    except (OSError, RuntimeError) as error:
        reason = summarize_error(error.__cause__ or error)
        raise VptError(f"{WORKER_START_FAILURE_MESSAGE}\nDask reports: {reason}") from error


@contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment `variables` temporarily, so that worker processes inherit them.

    Dask's `pre-spawn-environ` is not used, because it does not override a variable that is already set.
    """
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)


@contextmanager
def _monitor_workers(cluster: LocalCluster, client: Client) -> Iterator[None]:
    """Raise `VptError` if no worker is connected for `WORKER_RESTART_TIMEOUT_SECONDS`. Dask would wait forever."""
    finished = threading.Event()
    timed_out = threading.Event()

    def poll_workers() -> None:
        last_seen_time = time.monotonic()
        while not finished.wait(_WORKER_POLL_INTERVAL_SECONDS):
            if cluster.scheduler.workers:
                last_seen_time = time.monotonic()
            elif time.monotonic() - last_seen_time > WORKER_RESTART_TIMEOUT_SECONDS:
                timed_out.set()
                client.close()  # cancels every future
                return

    watchdog = threading.Thread(target=poll_workers, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        watchdog.join()
        if timed_out.is_set():
            raise VptError(WORKER_START_FAILURE_MESSAGE)

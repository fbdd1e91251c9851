"""Execute a study's cells on Dask. Each is one Kedro run, which depends on the run that creates its visual prompts."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from distributed import Client, Future, as_completed, get_worker

from vpt_pipeline.cluster.client import get_cores_per_worker, open_dask_client
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.errors import VptError, wrap_worker_errors
from vpt_pipeline.evaluation.metrics import describe_baseline
from vpt_pipeline.pipelines.config_loader import IN_MEMORY_PARAMETER
from vpt_pipeline.storage.files import write_bytes
from vpt_pipeline.study.design import Study
from vpt_pipeline.study.plan import Cell, ContactSheet
from vpt_pipeline.study.plots import plot_contact_sheet
from vpt_pipeline.study.results import CellResult, save_cell_result
from vpt_pipeline.tracking.run_names import format_run_name
from vpt_pipeline.tracking.runs import TrackedRun

logger = logging.getLogger(__name__)

_RESULT_SETTINGS = {"dataset", "method", "seed", "k"}  # stored with each cell's metrics

type _Task = Cell | str  # a cell, or the name of a contact sheet's exhibit


@dataclass(frozen=True)
class WorkerContext:
    """The driver's configuration, which each task applies to its worker process."""

    working_directory: Path
    env: str | None
    conf_source: str
    environment_variables: dict[str, str]
    thread_count: int | None  # None keeps the worker's default
    device: str

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Configure this worker, and return `function(*arguments)`."""
        import torch

        from vpt_pipeline.encoders.devices import assign_gpu

        worker = get_worker()
        if worker.state.nthreads > 1:  # the working directory and the loaded models are process-wide
            raise VptError("A study requires single-threaded Dask workers. Start each with --nthreads 1.")
        torch.set_num_threads(self.thread_count or torch.get_num_threads())
        if isinstance(worker.name, int):  # a local cluster names its workers by index
            assign_gpu(self.device, worker.name)
        os.environ.update(self.environment_variables)
        with wrap_worker_errors(), chdir(self.working_directory):
            return function(*arguments)

    def run_pipeline(self, pipeline_name: str, settings: Settings, *dependencies: object) -> CellResult:
        """Run a Kedro pipeline, and return its `cell_result` output, if any, with the elapsed seconds.

        `dependencies` are unused. Passing futures there makes Dask run this task after them.
        """
        from kedro.framework.project import configure_project
        from kedro.framework.session import KedroSession

        configure_project("vpt_pipeline")
        logging.getLogger("vpt_pipeline").setLevel(logging.WARNING)  # the driver logs one line per cell
        logging.getLogger("vpt_pipeline.data.loading").setLevel(logging.ERROR)  # planning already logged its warnings
        start_time = time.perf_counter()
        session = KedroSession.create(
            self.working_directory,
            save_on_close=False,
            env=self.env,
            runtime_params=settings.model_dump(mode="json") | {IN_MEMORY_PARAMETER: True},
            conf_source=self.conf_source,
        )
        with session:
            outputs = session.run(pipeline_names=[pipeline_name])
        result = outputs["cell_result"].load() if "cell_result" in outputs else {}
        return result | {"seconds": round(time.perf_counter() - start_time)}


def execute_on_cluster(
    study: Study, cells: list[Cell], contact_sheets: dict[str, ContactSheet], parent_run: TrackedRun
) -> dict[str, str]:
    """Run `cells` and draw `contact_sheets`, and save each result as it arrives.

    Return the error messages of the failed tasks, by cell key or exhibit name.
    """
    settings = study.get_settings()
    scheduler_address, worker_count = settings.study.scheduler, settings.study.workers
    context = WorkerContext(
        working_directory=Path.cwd(),
        env=study.env,
        conf_source=str(Path(study.conf_source).resolve()),
        environment_variables=parent_run.get_child_environment(),
        thread_count=None if scheduler_address else get_cores_per_worker(worker_count),
        device=settings.compute.device,
    )
    failures = {}
    with open_dask_client(scheduler_address, worker_count) as client:
        tasks = _submit_tasks(client, context, cells, contact_sheets)
        task_count = len(tasks)
        for completed_count, future in enumerate(as_completed(tasks), 1):
            task = tasks.pop(future)
            if isinstance(task, Cell):
                key, description = task.key, format_run_name(task.settings, [])
            else:
                key = description = task
            try:
                result = future.result()
            except Exception as error:
                failures[key] = str(error) or type(error).__name__
                logger.warning("[%d/%d] %s failed: %s", completed_count, task_count, description, failures[key])
                continue
            finally:
                future.release()  # Dask would recompute a result that a dead worker still held
            if isinstance(task, Cell):
                cell_settings = task.settings.model_dump(include=_RESULT_SETTINGS)
                save_cell_result(Path(settings.study.out), {"key": key} | cell_settings | result)
                baseline = describe_baseline(result["test_majority_accuracy"])
                description += f": {result['test_accuracy']:.1%} in {result['seconds']} s{baseline}"
            else:
                write_bytes(contact_sheets[task].path, result)
            logger.info("[%d/%d] %s", completed_count, task_count, description)
    return failures


def _submit_tasks(
    client: Client, context: WorkerContext, cells: list[Cell], contact_sheets: dict[str, ContactSheet]
) -> dict[Future, _Task]:
    """Submit the cells in order of seed and then cost, so that every table fills evenly, and then the contact sheets.

    The futures of the visual prompts are not returned, so Dask frees each when its dependent cells have finished.
    """
    tasks: dict[Future, _Task] = {}
    prompt_futures: dict[str, Future] = {}

    def submit(function: Callable[..., Any], *arguments: Any) -> Future:
        # The key gives each task its own group. Dask queues part of a large group until all other tasks have run.
        return client.submit(context.call, function, *arguments, key=(f"cell-{uuid4().hex}", 0), priority=-len(tasks))

    for cell in sorted(cells, key=lambda cell: (cell.settings.seed, cell.estimated_tokens)):
        dependencies = []
        if prompts_key := cell.visual_prompts_key:
            if prompts_key not in prompt_futures:
                prompt_futures[prompts_key] = submit(context.run_pipeline, "visual_prompts", cell.settings)
                run_name = format_run_name(cell.settings, ["visual_prompts"])
                prompt_futures[prompts_key].add_done_callback(partial(_log_visual_prompts, run_name))
            dependencies.append(prompt_futures[prompts_key])
        tasks[submit(context.run_pipeline, "study_cell", cell.settings, *dependencies)] = cell
    for exhibit_name, sheet in contact_sheets.items():
        tasks[submit(plot_contact_sheet, sheet)] = exhibit_name
    if prompt_futures:
        logger.info("Creating %d set(s) of visual prompts. The cells that use them wait.", len(prompt_futures))
    return tasks


def _log_visual_prompts(run_name: str, future: Future) -> None:
    """Log a finished visual prompts task. A failed one is reported by each cell that depends on it."""
    if future.status == "finished":
        logger.info("%s: finished", run_name)

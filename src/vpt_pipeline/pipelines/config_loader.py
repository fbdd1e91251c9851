"""The Kedro config loader, which resolves the settings once and passes them to the catalog as globals."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kedro.config import OmegaConfigLoader
from kedro.utils import find_kedro_project

from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.config.resolution import flatten_config, resolve_settings
from vpt_pipeline.data.corpus import locate_dataset
from vpt_pipeline.errors import VptError
from vpt_pipeline.pipelines.path_keys import PathKeys
from vpt_pipeline.study.design import resolve_study_settings

IN_MEMORY_PARAMETER = "in_memory"  # a runtime parameter that is no setting: it keeps intermediate datasets in memory
LAST_RUN_PATH = Path(".viz", "last_run.json")  # relative to the project
# The runtime parameters that the visual_prompts pipeline depends on.
_INVERSION_PARAMETER_PREFIXES = (
    *("dataset", "data_dir", "sheet", "encoding", "columns.", "task."),
    *("method", "backbone", "image_encoder", "tower.", "instruction", "template", "inversion.", "compute."),
)


class SettingsLoader(OmegaConfigLoader):
    """Validates the settings, and defines the `${globals:...}` values that conf/base/catalog.yml uses."""

    def __init__(
        self, conf_source: str, env: str | None = None, runtime_params: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        runtime_params = dict(runtime_params or {})
        is_in_memory = runtime_params.pop(IN_MEMORY_PARAMETER, False)
        base_directory, env_directory = _find_config_directories(Path(conf_source), env)
        super().__init__(
            conf_source,
            env and str(env_directory),
            runtime_params,
            base_env=str(base_directory),
            default_run_env=str(env_directory),
            **kwargs,
        )
        resolve_settings(runtime_params)  # validate first: OmegaConf's type errors are unclear
        parameters, datasets, backbones = self["parameters"], self["datasets"], self["backbones"]
        settings = resolve_settings(parameters, runtime_params, datasets=datasets, backbones=backbones)
        study = {
            "parameters": parameters,
            "runtime_params": runtime_params,
            "datasets": datasets,
            "backbones": backbones,
            "design": self["study"],
            "env": env,
            "conf_source": self.conf_source,
        }
        dataset_path, dataset_spec = locate_dataset(settings, datasets)
        study_settings = resolve_study_settings(settings, runtime_params, datasets)
        project_directory = find_kedro_project(Path.cwd()) or Path.cwd()  # as `KedroSession` finds it
        if settings.dataset in datasets and not dataset_path.exists():
            dataset_path = project_directory / dataset_path  # a notebook's working directory is not the project's
        path_keys = PathKeys(settings, dataset_path, dataset_spec)
        self["globals"] = self["globals"] | {
            "settings": settings.model_dump_json(),
            "quoted_settings": quote(settings.model_dump_json()),  # a dataset factory reads braces as placeholders
            "compute": settings.compute.model_dump_json(),
            "source": {"path": str(dataset_path.absolute()), "spec": dataset_spec.model_dump_json()},
            "inversion_command": self._format_inversion_command(runtime_params, env, is_in_memory),
            "keys": path_keys.to_dict(),
            "model": settings.model or path_keys.find_model_path(project_directory),
            "study": {"content": json.dumps(study, default=str), "out": study_settings.out},
            "tables": {"table": settings.table or "", "out": settings.out},
            "last_run": None if runtime_params or env else str(project_directory / LAST_RUN_PATH),
            "model_is_versioned": settings.model is None,
        }
        if is_in_memory:
            self["catalog"] = {name: _keep_in_memory(entry) for name, entry in self["catalog"].items()}

    def _format_inversion_command(self, runtime_params: dict[str, Any], env: str | None, is_in_memory: bool) -> str:
        """Return the shell command that creates the visual prompts for this run's settings."""
        program = "kedro" if Path("pyproject.toml").exists() else "vpt"
        command = [program, "run", "--pipeline=visual_prompts"]
        if env:
            command.append(f"--env={env}")
        assignments = [
            f"{key}={value}"
            for key, value in flatten_config(runtime_params)
            if key.startswith(_INVERSION_PARAMETER_PREFIXES)
        ]
        if is_in_memory:
            assignments.append(f"{IN_MEMORY_PARAMETER}=true")
        if assignments:
            command += ["--params", ",".join(assignments)]
        if not _is_packaged_config(Path(self.conf_source)):
            command.append(f"--conf-source={self.conf_source}")
        return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)


def _keep_in_memory(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a memory dataset's catalog entry if `entry` is an intermediate dataset's, and otherwise `entry`."""
    is_intermediate = entry.get("metadata", {}).get("intermediate")
    return {"type": "MemoryDataset", "copy_mode": "assign"} if is_intermediate else entry


def _is_packaged_config(conf_source: Path) -> bool:
    return conf_source.resolve() == (RESOURCE_ROOT / "conf").resolve()


def _find_config_directories(conf_source: Path, env: str | None) -> tuple[Path, Path]:
    """Return the base configuration directory, and the environment directory that overrides it.

    The working directory's conf/ takes precedence over the packaged one, but not over an explicit `--conf-source`.
    """
    conf_source = conf_source.resolve()
    roots = [Path("conf").resolve(), conf_source] if _is_packaged_config(conf_source) else [conf_source]

    def find_directory(name: str) -> Path | None:
        return next((root / name for root in roots if (root / name).is_dir()), None)

    base_directory = find_directory("base")
    env_directory = find_directory(env or "local")
    if env and not env_directory:
        raise VptError(f"There is no environment {env!r} in {' or '.join(dict.fromkeys(map(str, roots)))}.")
    if not base_directory or not any(base_directory.glob("catalog*")):
        raise VptError(
            f"{base_directory or conf_source} is not a complete copy of the project's conf/base. "
            "Put overrides in conf/local."
        )
    return base_directory, env_directory or base_directory

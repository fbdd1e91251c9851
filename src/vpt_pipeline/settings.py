"""Kedro's project settings."""

from importlib.util import find_spec

from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.pipelines.config_loader import SettingsLoader
from vpt_pipeline.pipelines.hooks import InputValidationHook, LastRunHook
from vpt_pipeline.pipelines.study.embedding_lock import EmbeddingLockHook
from vpt_pipeline.tracking.hook import MlflowHook

HOOKS: tuple[object, ...] = (MlflowHook(), EmbeddingLockHook(), InputValidationHook(), LastRunHook())
if find_spec("kedro_viz"):
    from vpt_pipeline.pipelines.workflow_hook import WorkflowHook

    HOOKS += (WorkflowHook(),)
DISABLE_HOOKS_FOR_PLUGINS = ("kedro-telemetry", "kedro_telemetry", "kedro-viz", "kedro_viz")
CONF_SOURCE = str(RESOURCE_ROOT / "conf")
CONFIG_LOADER_CLASS = SettingsLoader
CONFIG_LOADER_ARGS = {
    "config_patterns": {"datasets": ["datasets*"], "backbones": ["backbones*"], "study": ["study*"]},
    "merge_strategy": {"parameters": "soft", "datasets": "soft", "backbones": "soft", "study": "soft"},
}

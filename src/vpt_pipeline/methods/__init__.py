"""The classification methods and their registry.

Each module in `METHODS` defines `METHOD`, an instance of `base.Method`. It is imported on first use, because some
methods import slow libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vpt_pipeline.errors import VptError, describe_unknown_name, wrap_import_errors

if TYPE_CHECKING:
    from vpt_pipeline.methods.base import Method

METHODS = {
    "vpt": ".vpt.method",
    "multiview": ".multiview.method",
    "soft_prompt": ".baselines.soft_prompt",
    "pet": ".baselines.pet",
    "lm_bff": ".baselines.lm_bff",
    "efl": ".baselines.efl",
    "p_tuning": ".baselines.p_tuning",
    "tfidf": ".tfidf",
}
STUDENT_METHOD = "student"  # not in METHODS, because only `vpt distil` creates its models


@wrap_import_errors()
def get_method(name: str) -> Method:
    """Import and return the method registered as `name`, or raise `VptError`."""
    modules = METHODS | {STUDENT_METHOD: ".student"}
    if name not in modules:
        raise VptError(describe_unknown_name("method", name, METHODS))
    return import_module(modules[name], __name__).METHOD

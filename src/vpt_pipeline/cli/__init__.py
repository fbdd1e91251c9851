"""The `vpt` command. Kedro also loads `cli` from this package, so `kedro run` is `vpt run`.

Each command imports its dependencies when it is invoked, which keeps `--help` fast.
"""

from vpt_pipeline.cli import experiments, inference, labelling, train  # importing a module registers its commands
from vpt_pipeline.cli.base import cli

__all__ = ["cli", "experiments", "inference", "labelling", "train"]

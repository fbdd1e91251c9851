"""Entry point for `python -m vpt_pipeline`, which is equivalent to the `vpt` command."""

from vpt_pipeline.cli import cli

if __name__ == "__main__":
    cli(prog_name="vpt")

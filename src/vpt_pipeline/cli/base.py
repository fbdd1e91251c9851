"""The command group, and what all commands share: error reporting, output encoding and SIGTERM handling."""

import logging
import re
import signal
import sys
import threading
from _thread import interrupt_main
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import Any

import click

from vpt_pipeline.errors import describe_undecodable_path, find_user_error, wrap_import_errors

_INTERRUPT_RETRY_SECONDS = 0.05


class VptCommand(click.Command):
    """A command that reports user errors without a traceback.

    This logic is not in the group, because `kedro` invokes the commands without their group.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse `args`, and reject a repeated single-value option, of which click would keep the last value."""
        _configure_output_encoding()
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag):
                raise click.UsageError(f"{parameter.opts[0]} was passed {count} times, but takes one value.", ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        logging.basicConfig(format="%(message)s")
        try:
            with _handle_sigterm_as_interrupt(), wrap_import_errors():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on a closed pipe, as after `| head`
        except Exception as error:
            if user_error := find_user_error(error):
                raise click.ClickException(str(user_error)) from None
            # ONNX, Kedro and MLflow accept only UTF-8 paths.
            if isinstance(error, UnicodeEncodeError) and re.fullmatch(".*[\udc80-\udcff].*", error.object):
                raise click.ClickException(describe_undecodable_path(error.object)) from None
            raise


@click.group(name="vpt", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vpt-pipeline")
def cli() -> None:
    """Train, apply and evaluate few-shot text classifiers."""


cli.command_class = VptCommand


@contextmanager
def _handle_sigterm_as_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM. Python discards one that is raised in a finalizer, so that is retried."""
    previous_hook = sys.unraisablehook

    def retry_interrupt(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            threading.Timer(_INTERRUPT_RETRY_SECONDS, interrupt_main, [signal.SIGTERM]).start()
        else:
            previous_hook(unraisable)

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = retry_interrupt
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGTERM, previous_handler)


def _configure_output_encoding() -> None:
    """Use UTF-8 for redirected standard output, and for any standard stream that cannot encode Chinese."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            is_redirected_stdout = stream is sys.stdout and not stream.isatty()
            supports_chinese = bool("中".encode(stream.encoding, "ignore"))
            encoding = stream.encoding if supports_chinese and not is_redirected_stdout else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")

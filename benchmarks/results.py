"""Result files in JSON Lines format, one record per measurement.

`measure_once` skips keys that are already recorded, so an interrupted script resumes. To measure again after a change
to the code or the defaults, delete the file.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).parent.resolve() / "results"
SPEED_BENCHMARKS = ["inversion", "tuning", "fitting", "rerun", "refit"]  # in execution and display order

type Record = dict[str, Any]


def read_records(name: str) -> list[Record]:
    """Return the records of the result file `name`, or an empty list if it does not exist."""
    path = _get_path(name)
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def measure_once(name: str, key: Record, measure: Callable[[], Record]) -> Record:
    """Return the record that matches `key`. If the file has none, call `measure`, and append and print the result."""
    for record in read_records(name):
        if _has_key(record, key):
            return record
    logging.getLogger("vpt_pipeline").setLevel(logging.ERROR)
    record = dict(key)
    for field, value in measure().items():
        record[field] = round(value, 4) if isinstance(value, float) else value
    with _get_path(name).open("a", encoding="utf-8") as file:
        file.write(_serialize([record]))
    print(_serialize([record]), end="", flush=True)
    return record


def replace_records(name: str, key: Record, records: list[Record]) -> None:
    """Replace the records that match `key` with `records`, adding the fields of `key` to each, and print them."""
    kept_records = [record for record in read_records(name) if not _has_key(record, key)]
    new_records = [key | record for record in records]
    _get_path(name).write_text(_serialize(kept_records + new_records), "utf-8")
    print(_serialize(new_records), end="", flush=True)


def describe_benchmark_hardware(in_int8: bool = True) -> str:
    """Return the processor, core count and precision, for a record's `hardware` field.

    Pass `in_int8=False` for work that does not use multiview's encoders, which are quantized to int8 on a CPU.
    """
    # Imported here so that reading results does not import torch.
    from vpt_pipeline.config.resolution import resolve_settings
    from vpt_pipeline.encoders.devices import describe_hardware
    from vpt_pipeline.encoders.precision import is_on_cpu

    compute = resolve_settings().compute
    return describe_hardware(compute, in_int8 and is_on_cpu(compute))


def _get_path(name: str) -> Path:
    return RESULTS_DIRECTORY / f"{name}.jsonl"


def _has_key(record: Record, key: Record) -> bool:
    return key.items() <= record.items()


def _serialize(records: list[Record]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)

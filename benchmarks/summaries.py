"""Selection and formatting of benchmark records."""

from collections.abc import Iterator, Sequence
from functools import cache
from statistics import mean, stdev

from benchmarks.results import Record, read_records

TableRows = Iterator[Sequence[object]]
NOT_RUN = "not run"

read_cached_records = cache(read_records)


def select_records(name: str, **fields: object) -> list[Record]:
    """Return the records of the result file `name` that have these field values."""
    return [record for record in read_cached_records(name) if fields.items() <= record.items()]


def list_distinct_values(name: str, field: str) -> list:
    return list(dict.fromkeys(record[field] for record in read_cached_records(name)))


def get_percentages(records: list[Record], field: str = "accuracy") -> list[float]:
    """Return `field` of each record, times 100. A multi-label record gives its micro-F1 for `accuracy`."""
    return [100 * record["micro_f1" if field == "accuracy" and "micro_f1" in record else field] for record in records]


def format_mean(records: list[Record], field: str = "accuracy") -> str:
    return f"{mean(get_percentages(records, field)):.1f}" if records else NOT_RUN


def format_mean_and_deviation(records: list[Record]) -> str:
    if len(records) < 2:
        return format_mean(records)
    return f"{format_mean(records)} ± {stdev(get_percentages(records)):.1f}"


def format_paired_difference(records: list[Record], baseline_records: list[Record]) -> str:
    """Return the mean accuracy difference from the baseline, paired by seed, with its standard error."""
    baselines = {record.get("seed"): record["accuracy"] for record in baseline_records}
    paired_records = [record for record in records if record.get("seed") in baselines]
    differences = [100 * (record["accuracy"] - baselines[record.get("seed")]) for record in paired_records]
    if not differences:
        return NOT_RUN
    if len(differences) < 2:
        return f"{mean(differences):+z.1f}"
    return f"{mean(differences):+z.1f} ± {stdev(differences) / len(differences) ** 0.5:.1f}"

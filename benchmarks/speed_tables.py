"""The docs' speed tables. Each function yields a header and then the rows."""

from benchmarks.results import SPEED_BENCHMARKS, Record
from benchmarks.summaries import TableRows, format_mean, list_distinct_values, select_records


def tabulate_speed() -> TableRows:
    yield "Work", "Reference", "Its seconds", "Ours", "Ratio", "Quality", "Reference extrapolated", "Hardware"
    for run in sorted(select_records("speed"), key=lambda run: SPEED_BENCHMARKS.index(run["line"])):
        timings = [run[key] for key in ("work", "reference", "reference_seconds", "seconds")]
        yield *timings, f"{run['ratio']:.1f}x", run["quality"], run["scaled"], run["hardware"].replace(" 2 cores,", "")


def tabulate_encoder_cost() -> TableRows:
    yield "Encoders", "Fit of 160 rows, s", "One row, s", "Headlines a second", "Peak MB"
    for run in select_records("encoder-cost"):
        yield [run[key] for key in ("encoders", "fit_seconds", "one_row_seconds", "rate", "peak_mb")]


def tabulate_runtimes() -> TableRows:
    yield "Runtime", "Headlines a second", "Error"
    for run in select_records("runtimes"):
        yield run["runtime"], run["rate"], f"{run['error']:.1%}"


def get_latest_record_by_model(name: str, dataset: str) -> dict[str, Record]:
    return {run["model"]: run for run in select_records(name, dataset=dataset)}


def tabulate_students() -> TableRows:
    models = {"full": "Teacher", "student": "Student", "escalating": "With `--escalate`", "SetFit": "SetFit"}
    yield "Dataset", *(f"{title}: accuracy, rate" for title in models.values())
    for dataset in list_distinct_values("predicting-accuracy", "dataset"):
        scores = get_latest_record_by_model("predicting-accuracy", dataset)
        (scores["SetFit"],) = select_records("tasks-setfit", dataset=dataset, seed=0)
        rates = get_latest_record_by_model("predicting-rates", dataset)
        yield dataset, *(f"{format_mean([scores[model]])}, {rates[model]['rate']:,.0f}" for model in models)


def tabulate_student_deployment() -> TableRows:
    (server,) = select_records("predicting-server", model="student")
    (dask,) = select_records("predicting-dask")
    yield "Requests", "Failures", "Median, ms", "99th percentile, ms", "One Dask worker, s", "Two workers, s"
    yield (
        f"{server['requests']:,}",
        *(server[key] for key in ("failures", "p50_ms", "p99_ms")),
        dask["seconds_1"],
        dask["seconds_2"],
    )

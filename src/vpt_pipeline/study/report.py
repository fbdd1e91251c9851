"""The study's report: one HTML page, each table as CSV, Markdown and LaTeX, and each figure as PNG."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.errors import VptError
from vpt_pipeline.evaluation.reports import TextTable, format_latex_table, format_markdown_table, render_template
from vpt_pipeline.methods import METHODS, get_method
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.study import plots
from vpt_pipeline.study.claims import ClaimResult, evaluate_claims
from vpt_pipeline.study.design import Exhibit, StudyDesign, get_dataset_name
from vpt_pipeline.study.grid_scores import build_grid_csv_rows, build_grid_table, collect_point_scores
from vpt_pipeline.study.plan import StudyPlan
from vpt_pipeline.study.results import RESULTS_FILENAME, CellResult
from vpt_pipeline.study.scores import FAILED, ArmScore, aggregate_scores, build_score_table, build_statistics_table
from vpt_pipeline.tables import write_table

PAGE_FILENAME = "report.html"
_CLAIMS_STEM = "claims"
_EXHIBIT_SUFFIXES = (".png", ".md", ".tex", ".csv")


@dataclass
class ReportSection:
    """The results of one exhibit."""

    exhibit: Exhibit
    table: TextTable = field(default_factory=list)
    csv_rows: Sequence[Sequence[Any]] = ()  # the header, and then rows whose numbers are unformatted
    scores: list[ArmScore] = field(default_factory=list)
    figure: bytes | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def figure_width(self) -> int:
        """The figure's width in pixels, from its PNG header, or 0 if there is no figure."""
        return int.from_bytes((self.figure or b"")[16:20])


@dataclass(frozen=True)
class StudyReport:
    design: StudyDesign
    sections: dict[str, ReportSection]  # by exhibit name
    claim_results: list[ClaimResult]
    html: str
    settings: Settings

    def write(self) -> None:
        """Write the report's files to `study.out`."""
        for name, section in self.sections.items():
            figure_output = _get_output(self.settings, f"{name}.png")
            if section.figure:
                figure_output.write_bytes(section.figure)
            else:  # an existing figure is stale: it was drawn with other settings
                figure_output.check_writable()
                figure_output.path.unlink(missing_ok=True)
            if section.table:
                self._write_table(name, section.table, section.csv_rows)
                _get_output(self.settings, f"{name}.tex").write_bytes(format_latex_table(section.table).encode())
        if self.claim_results:
            claims_table = [["Claim", "Verdict", "Evidence"]]
            for name, claim, verdict, evidence in self.claim_results:
                claims_table.append([f"{claim} ({self.design.exhibits[name].label})", verdict.capitalize(), evidence])
            self._write_table(_CLAIMS_STEM, claims_table, [ClaimResult._fields, *self.claim_results])
        _get_output(self.settings, PAGE_FILENAME).write_bytes(self.html.encode())

    def list_files(self) -> list[Path]:
        """Return the report's existing files and the results file. A user's files in `study.out` are excluded."""
        filenames = [*_list_report_filenames(self.design), RESULTS_FILENAME]
        paths = (Path(self.settings.study.out, filename) for filename in filenames)
        return [path for path in paths if path.exists()]

    def _write_table(self, stem: str, table: TextTable, csv_rows: Sequence[Sequence[Any]]) -> None:
        _get_output(self.settings, f"{stem}.md").write_bytes(format_markdown_table(table).encode())
        write_table(_get_output(self.settings, f"{stem}.csv"), csv_rows[0], csv_rows[1:])


def check_report_writable(plan: StudyPlan) -> None:
    """Raise `VptError` if a file of the report cannot be written, or must not be overwritten."""
    settings = plan.study.get_settings()
    filenames = _list_report_filenames(plan.study.design)
    if len(set(filenames)) < len(filenames):
        raise VptError(f"In study.yml, rename the exhibit {_CLAIMS_STEM}: the verdicts are written under that name.")
    for filename in filenames:
        _get_output(settings, filename).check_writable()


def create_report(plan: StudyPlan, results: Mapping[str, CellResult], failures: Mapping[str, str]) -> StudyReport:
    """Return the report on `results`, by cell key. `failures` has error messages by cell key or exhibit name."""
    design = plan.study.design
    sections = {name: _create_section(plan, name, results, failures) for name in design.exhibits}
    claim_results = evaluate_claims(design, {name: section.scores for name, section in sections.items()})
    planned_methods = {cell.settings.method for cell in plan.cells.values()}
    grid = plan.study.grid
    html = render_template(
        "study.html",
        plan=plan,
        design=design,
        grid_axes=grid.axes if grid else {},
        sections=sections,
        claim_results=claim_results,
        finished_count=len(plan.cells.keys() & results.keys()),
        runs_by_device=_count_runs_by_device(plan, results),
        methods={name: _describe_method(plan, name) for name in METHODS if name in planned_methods},
        shot_counts={get_dataset_name(name): _format_shot_count(plan, name) for name in plan.dataset_statistics},
    )
    return StudyReport(design, sections, claim_results, html, plan.study.get_settings())


def _create_section(
    plan: StudyPlan, exhibit_name: str, results: Mapping[str, CellResult], failures: Mapping[str, str]
) -> ReportSection:
    design = plan.study.design
    exhibit = design.exhibits[exhibit_name]
    if exhibit.kind == "statistics":
        remarks = [f"{dataset}: {error}" for dataset, error in plan.dataset_errors.items()]
        table = build_statistics_table(plan, exhibit)
        csv_rows = [[value.replace(",", "") for value in row] for row in table]
        return ReportSection(exhibit, table, csv_rows, remarks=remarks)
    if exhibit.kind == "pictures":
        path = plan.get_contact_sheets()[exhibit_name].path
        if path.exists():
            return ReportSection(exhibit, figure=path.read_bytes())
        remark = f"{FAILED}: {failures[exhibit_name]}" if exhibit_name in failures else "Not run."
        return ReportSection(exhibit, remarks=[remark])

    scores = list(aggregate_scores(plan, exhibit_name, results, failures))
    if (grid := plan.study.grid) and grid.axes:
        point_scores = collect_point_scores(grid, plan.ignored_axes, scores)
        table, csv_rows = build_grid_table(grid, point_scores), build_grid_csv_rows(grid, point_scores)
        heat_maps = plots.plot_heat_maps(grid, point_scores)
        remarks = [f"{entry.point.name}: {entry.score.remark}" for entry in point_scores if entry.score.remark]
        return ReportSection(exhibit, table, csv_rows, scores, heat_maps, remarks)

    figure = None
    if exhibit.kind == "bars":
        figure = plots.plot_bars(exhibit.title, scores)
    elif exhibit.kind == "line" and exhibit.sweep:
        setting_label = design.get_setting_label(exhibit.sweep.setting)
        figure = plots.plot_sweep(exhibit.title, exhibit.sweep, setting_label, scores)
    return ReportSection(
        exhibit,
        table=build_score_table(design, exhibit, scores),
        csv_rows=[[column.name for column in fields(ArmScore)], *map(astuple, scores)],
        scores=scores,
        figure=figure,
        remarks=list(dict.fromkeys(f"{score.arm}: {score.remark}" for score in scores if score.remark)),
    )


def _count_runs_by_device(plan: StudyPlan, results: Mapping[str, CellResult]) -> dict[str, Counter[str]]:
    """Return, for each device, the number of finished cells of each method and precision, such as "vpt in float32"."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, cell in plan.cells.items():
        if key in results:
            device, _, precision = results[key]["hardware"].rpartition(", ")
            # A method without a pretrained model does not use the precision.
            counts[device][f"{cell.settings.method} in {precision}" if cell.checkpoints else cell.settings.method] += 1
    return counts


def _describe_method(plan: StudyPlan, method: str) -> tuple[str, list[str]]:
    """Return the description of `method`, and every checkpoint that one of its cells uses."""
    cells = (cell for cell in plan.cells.values() if cell.settings.method == method)
    return get_method(method).description, sorted({checkpoint for cell in cells for checkpoint in cell.checkpoints})


def _format_shot_count(plan: StudyPlan, dataset: str) -> str:
    """Return the number of training examples per class, which is a range if some class has fewer than k."""
    k = plan.study.get_settings({"dataset": dataset}).k
    statistics = plan.dataset_statistics[dataset]
    if isinstance(statistics, str):
        return str(k)
    min_count = min(k, statistics.min_class_size)
    max_count = min(k, statistics.max_class_size)
    return str(min_count) if min_count == max_count else f"{min_count} to {max_count}"


def _list_report_filenames(design: StudyDesign) -> list[str]:
    filenames = [PAGE_FILENAME, *(name + suffix for name in design.exhibits for suffix in _EXHIBIT_SUFFIXES)]
    if any(exhibit.claims for exhibit in design.exhibits.values()):
        filenames += [f"{_CLAIMS_STEM}.md", f"{_CLAIMS_STEM}.csv"]
    return filenames


def _get_output(settings: Settings, filename: str) -> Output:
    path = Path(settings.study.out, filename)
    if settings.study.compare:
        return Output(path, "compare", settings.force, "--force (in Kedro, force=true)")
    return Output(path, "study", settings.force, "force=true")

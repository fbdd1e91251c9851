"""Loading of the corpus that the `dataset` setting names: a benchmark, the demo, a table or a directory of tables."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from vpt_pipeline.config.paths import DEMO_DIRECTORY
from vpt_pipeline.config.settings import DatasetSpec, Settings
from vpt_pipeline.data.benchmark_datasets import READERS, DatasetDirectory
from vpt_pipeline.data.examples import Classes, Corpus, Examples
from vpt_pipeline.data.labels import flatten_labels
from vpt_pipeline.data.loading import build_task_classes, load_examples
from vpt_pipeline.data.normalization import get_duplicate_key
from vpt_pipeline.errors import VptError, describe_unknown_name, describe_validation_error, format_list
from vpt_pipeline.tables import TableFile, read_classes
from vpt_pipeline.tables.grid import INPUT_SUFFIXES

logger = logging.getLogger(__name__)

DEMO_PATH = DEMO_DIRECTORY / "demo.csv"
DEMO_SPLIT_RATIOS = (10, 8, 12)  # with 30 examples per class, 8:1:1 would leave only 3 for testing
SPLIT_FILE_STEMS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


def locate_dataset(settings: Settings, datasets: Mapping[str, object]) -> tuple[Path, DatasetSpec]:
    """Return the path and the specification of `settings.dataset`. A benchmark's directory may not exist yet.

    `datasets` is the contents of datasets.yml. A name in it takes precedence over a path.
    """
    if settings.dataset not in datasets:
        path = Path(settings.dataset).expanduser()
        if not path.exists():
            raise VptError(describe_unknown_name("dataset, file or directory", settings.dataset, datasets))
        return path, DatasetSpec(reader="directory" if path.is_dir() else "table")

    try:
        spec = DatasetSpec.model_validate(datasets[settings.dataset])
    except ValidationError as error:
        raise VptError(f"In datasets.yml, under {settings.dataset}: {describe_validation_error(error)}.") from None
    if spec.reader == "demo":
        return DEMO_PATH, spec
    if spec.reader not in READERS:
        raise VptError(describe_unknown_name("reader", spec.reader, [*READERS, "demo"]))
    return Path(settings.data_dir, settings.dataset).expanduser(), spec


def load_corpus(path: Path, spec: DatasetSpec, settings: Settings) -> Corpus:
    """Read the dataset that `locate_dataset` found, with the class descriptions from `columns.classes`."""
    classes_path = settings.columns.classes
    descriptions = read_classes(Path(classes_path)) if classes_path else {}
    local_path = Path(settings.dataset)
    if local_path.is_dir() and local_path.resolve() != path.resolve():
        logger.warning(
            "dataset=%s selects the entry in datasets.yml. For the local directory, use ./%s.", local_path, local_path
        )
    match spec.reader:
        case "directory":
            return _read_directory_corpus(path, descriptions, settings)
        case "table":
            return _read_table_corpus(path, descriptions, settings)
        case "demo":
            return replace(_read_table_corpus(path, descriptions, settings), split_ratios=DEMO_SPLIT_RATIOS)
    corpus = READERS[spec.reader](DatasetDirectory(path, spec.source), spec.classes, settings.split)
    if unknown_classes := [name for name in descriptions if name not in corpus.classes]:
        raise VptError(f"{classes_path} describes classes that this dataset lacks: {format_list(unknown_classes)}.")
    return replace(corpus, classes=corpus.classes | descriptions)


def find_split_tables(directory: Path) -> Mapping[str, Path]:
    """Return the table of each split in `directory`, with the training table first. Validation is optional."""
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in INPUT_SUFFIXES)
    split_paths: dict[str, Path] = {}
    for split_name, stems in SPLIT_FILE_STEMS.items():
        matches = [path for path in paths if path.stem.lower() in stems]
        if len(matches) > 1:
            file_names = format_list(path.name for path in matches)
            raise VptError(f"{directory} has several {split_name} tables: {file_names}. Keep one.")
        if matches:
            split_paths[split_name] = matches[0]
        elif split_name != "validation":
            raise VptError(
                f"{directory} has no {split_name} table, such as {split_name}.csv. "
                "A dataset directory needs a train table and a test table."
            )
    return split_paths


def _read_table_corpus(path: Path, descriptions: Classes, settings: Settings) -> Corpus:
    (examples,) = _read_tables([path], descriptions, settings)
    classes = build_task_classes(examples.labels, descriptions, settings.task)
    return Corpus(classes, _drop_seen_texts(examples, set()))


def _read_directory_corpus(directory: Path, descriptions: Classes, settings: Settings) -> Corpus:
    """Read one table per split. The test table is kept whole, and its texts are removed from the other splits."""
    paths = find_split_tables(directory)
    splits = dict(zip(paths, _read_tables(paths.values(), descriptions, settings), strict=True))
    known_classes = {*flatten_labels(splits["train"].labels, settings.task), *descriptions}
    for split_name, examples in splits.items():
        _check_classes_known(paths[split_name], flatten_labels(examples.labels, settings.task), known_classes)
    all_labels = [label for examples in splits.values() for label in examples.labels]
    classes = build_task_classes(all_labels, descriptions, settings.task)

    seen_keys = set(map(get_duplicate_key, splits["test"].texts))
    for split_name in ("train", "validation"):
        examples = splits.get(split_name, Examples())
        if overlap_count := sum(get_duplicate_key(text) in seen_keys for text in examples.texts):
            logger.warning("%s: skipped %d rows whose texts are in another split.", paths[split_name], overlap_count)
        splits[split_name] = _drop_seen_texts(examples, seen_keys)
    if not splits["train"]:
        raise VptError(f"Every text of {paths['train']} is also in {paths['test']}. Use disjoint tables.")
    return Corpus(
        classes,
        splits["train"],
        splits["validation"],
        splits["test"],
        split_ratios=(1, 0, 0) if "validation" in paths else (3, 1, 0),
        min_train_per_class=settings.k,
    )


def _read_tables(paths: Iterable[Path], descriptions: Classes, settings: Settings) -> Iterator[Examples]:
    """Yield each table's examples. Later tables prefer the first one's columns and the earlier class spellings."""
    column_hints: list[str | None] = [None, None]
    known_classes = set(descriptions)
    for path in paths:
        file = TableFile(path, settings.sheet, settings.encoding)
        examples = load_examples(file, settings.columns, settings.task, column_hints, known_classes)
        if not any(column_hints):
            column_hints = [examples.text_column, examples.label_column]
        known_classes.update(flatten_labels(examples.labels, settings.task))
        for note in examples.notes:
            logger.info("%s: %s", path.name, note)
        yield examples.drop_provenance()


def _check_classes_known(path: Path, labels: list[str], known_classes: set[str]) -> None:
    """Raise if most `labels` are unknown. Only warn about fewer, since a rare class may have no training example."""
    unknown_labels = [label for label in labels if label not in known_classes]
    if not unknown_labels:
        return
    message = f"{path} has labels that the training table lacks: {format_list(sorted(set(unknown_labels)))}."
    if 2 * len(unknown_labels) > len(labels):
        raise VptError(f"{message} Use the same labels in both tables.")
    logger.warning("%s Those classes are predicted zero-shot, from their names.", message)


def _drop_seen_texts(examples: Examples, seen_keys: set[str]) -> Examples:
    """Return the first example of each duplicate key that is not in `seen_keys`, and add those keys to it."""
    indices = []
    for index, key in enumerate(map(get_duplicate_key, examples.texts)):
        if key not in seen_keys:
            seen_keys.add(key)
            indices.append(index)
    return examples.take(indices)

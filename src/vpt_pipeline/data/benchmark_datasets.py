"""The download of the benchmark datasets, and a reader for each one's native format.

A reader takes the dataset's directory, its label map and the index of a published split, which only FewCLUE has.
"""

import json
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from vpt_pipeline.config.paths import get_cache_directory
from vpt_pipeline.config.settings import ColumnSettings, DownloadSource
from vpt_pipeline.data.examples import Corpus, Examples
from vpt_pipeline.data.loading import load_examples
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.files import replace_durably, write_atomically, write_text
from vpt_pipeline.storage.hashing import hash_values
from vpt_pipeline.tables import TableFile

LabelMap = dict[str, str]  # label in the files -> class name


@dataclass(frozen=True)
class DatasetDirectory:
    """A benchmark's local directory, whose files are downloaded from `source` on first use."""

    path: Path
    source: DownloadSource

    def fetch_file(self, name: str) -> Path:
        """Return the path of the file `name`, downloading it if it is missing."""
        return self.fetch_any(name)[0]

    def fetch_any(self, *names: str) -> list[Path]:
        """Return the paths of those `names` that exist, downloading them first if none does."""
        if paths := self._find_existing(names):
            return paths
        if not self.source.url:
            raise VptError(f"{names[0]} is not in {self.path}, and the dataset has no download URL. Put it there.")
        self._download_files(names)
        if paths := self._find_existing(names):
            return paths
        raise VptError(f"The download from {self.source.url} lacks {names[0]}. Put that file in {self.path}.")

    def _find_existing(self, names: tuple[str, ...]) -> list[Path]:
        return [self.path / name for name in names if (self.path / name).exists()]

    def _download_files(self, names: tuple[str, ...]) -> None:
        """Download the files `names`, or all of the source's files if they are archives."""
        remote_names = [name for name in self.source.files if self.source.unzip or name in names]
        # Files are staged until all have arrived, so that a partial download is never read as a smaller dataset.
        staging_directory = self.path / ".download"
        try:
            staging_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(staging_directory / "lock"):
                if self._find_existing(names):  # another process downloaded them
                    return
                for name in remote_names:
                    if not (self.path / name).exists():
                        self._retrieve_file(name, staging_directory)
                for name in remote_names:
                    self._install_file(staging_directory / name)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            urls = " and ".join(self.source.url + name for name in remote_names)
            raise VptError(
                f"{names[0]} is not in {self.path}, and downloading it failed ({error}).\n"
                f"Put {urls} in {self.path}, or set data_dir to a directory that contains {self.path.name}/."
            ) from error

    def _retrieve_file(self, name: str, staging_directory: Path) -> None:
        """Download one file into `staging_directory`, and verify its checksum."""
        import pooch

        pooch.get_logger().setLevel("WARNING")
        # pooch tests the bar's truth value, which is that of its total, and then sets the total.
        with create_progress_bar(1, f"Downloading {name}", "bytes") as bar:
            pooch.retrieve(self.source.url + name, self.source.files[name], name, staging_directory, progressbar=bar)

    def _install_file(self, staged_path: Path) -> None:
        """Move a staged file into the directory, or extract it there if it is an archive."""
        if not self.source.unzip:
            replace_durably(staged_path, self.path / staged_path.name)
            return
        try:
            # An archive that the user has put in the directory is not staged.
            _extract_flat(staged_path if staged_path.exists() else self.path / staged_path.name, self.path)
        finally:
            staged_path.unlink(missing_ok=True)


def read_thucnews(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read the title, which is the first line, of each THUCNews/<class>/<number>.txt, zipped or not."""
    source = directory.fetch_any("THUCNews", "THUCNews.zip")[-1]
    # Opening 836,000 articles takes minutes, so their titles are cached.
    mtimes = [path.stat().st_mtime_ns for path in (source, *sorted(source.glob("*")))]
    cache_key = hash_values(str(source.resolve()), mtimes, label_map)[:16]
    cache_path = get_cache_directory() / "titles" / f"{cache_key}.json"
    if not cache_path.exists():
        articles = []
        with create_progress_bar(None, "Reading titles", "articles") as bar:
            for path, title in _iterate_first_lines(source):
                if title and path.parent.name in label_map:
                    articles.append((path.parent.name, path.name, title))
                bar.update()
        write_text(cache_path, json.dumps([(title, label_map[label]) for label, _, title in sorted(articles)]))
    return _build_corpus(label_map, Examples.from_pairs(json.loads(cache_path.read_bytes())))


def read_thucnews10(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read lines of a title, a tab and a class number, pooled from whichever of the three files exist."""

    def parse_line(line: str) -> tuple[str, str]:
        title, label = line.rsplit("\t", 1)
        return _build_pair(title, label, label_map)

    paths = directory.fetch_any("train.txt", "dev.txt", "test.txt")
    pairs = (pair for path in paths for pair in _parse_lines(path, parse_line, "a title, a tab and a class number"))
    return _build_corpus(label_map, Examples.from_pairs(pairs))


def read_toutiao(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read the title and the category code from each line of toutiao_cat_data.txt."""

    def parse_line(line: str) -> tuple[str, str]:
        _, label, _, title, _ = line.split("_!_", 4)
        return _build_pair(title, label, label_map)

    path = directory.fetch_file("toutiao_cat_data.txt")
    pairs = _parse_lines(path, parse_line, "id, code, tag, title, keywords joined by _!_")
    return _build_corpus(label_map, Examples.from_pairs(pairs))


def read_inews(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read the three published splits. A text is an article's title and body."""

    def parse_line(line: str) -> tuple[str, str]:
        label, _, title, body = line.split("_!_", 3)
        return _build_pair(f"{title} {body}", label, label_map)

    def read_split(name: str) -> Examples:
        path = directory.fetch_file(name)
        pairs = _parse_lines(path, parse_line, "label, id, title, body joined by _!_", may_have_header=True)
        return Examples.from_pairs(pairs)

    train, validation, test = map(read_split, ("train.txt", "dev.txt", "test.txt"))
    if len(set(test.labels)) == 1:
        raise VptError(
            f"Every row of {directory.fetch_file('test.txt')} has the same label, so this copy withholds the test "
            "labels. Use a copy that has them."
        )
    return _build_corpus(label_map, train, validation=validation, test=test, split_ratios=(1, 0, 0))


def read_news_sentiment(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read the `title` column of train.csv, and of dev.csv as the test set."""

    def read_split(name: str) -> Examples:
        columns = ColumnSettings(text="title", label="label", classes=None)
        examples = load_examples(TableFile(directory.fetch_file(name)), columns)
        return Examples.from_pairs(_build_pair(text, label, label_map) for text, label in examples.iterate_pairs())

    return _build_corpus(label_map, read_split("train.csv"), test=read_split("dev.csv"), split_ratios=(3, 1, 0))


def read_iflytek(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read train.json, and dev.json as the test set. The paper does the same, since CLUE's test set is unlabelled."""
    label_map = dict(_read_json_fields(directory.fetch_file("labels.json"), "label", "label_des"))
    train = _read_json_examples(directory.fetch_file("train.json"), "sentence", label_map)
    test = _read_json_examples(directory.fetch_file("dev.json"), "sentence", label_map)
    return _build_corpus(label_map, train, test=test, split_ratios=(3, 1, 0))


def read_csldcp(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read a FewCLUE split whose labels are the class names in labels_all.txt."""
    names = _parse_lines(directory.fetch_file("labels_all.txt"), str.strip, "a class name")
    return _read_fewclue(directory, {name: name for name in names}, split_index, "content", [])


def read_tnews(directory: DatasetDirectory, label_map: LabelMap, split_index: int) -> Corpus:
    """Read a FewCLUE split and its unlabelled texts."""
    unlabelled = [text for (text,) in _read_json_fields(directory.fetch_file("unlabeled.json"), "sentence") if text]
    return _read_fewclue(directory, label_map, split_index, "sentence", unlabelled)


# The keys are the values of `reader` in datasets.yml.
READERS: dict[str, Callable[[DatasetDirectory, LabelMap, int], Corpus]] = {
    "thucnews": read_thucnews,
    "thucnews10": read_thucnews10,
    "toutiao": read_toutiao,
    "inews": read_inews,
    "news_sentiment": read_news_sentiment,
    "iflytek": read_iflytek,
    "csldcp": read_csldcp,
    "tnews": read_tnews,
}


def _read_fewclue(
    directory: DatasetDirectory, label_map: LabelMap, split_index: int, text_key: str, unlabelled: list[str]
) -> Corpus:
    train, validation, test = (
        _read_json_examples(directory.fetch_file(f"{stem}.json"), text_key, label_map)
        for stem in (f"train_{split_index}", f"dev_{split_index}", "test_public")
    )
    return _build_corpus(
        label_map, train, validation=validation, test=test, unlabelled=unlabelled, split_ratios=(1, 0, 0)
    )


def _build_corpus(label_map: LabelMap, train: Examples, **fields: Any) -> Corpus:
    return Corpus(dict.fromkeys(label_map.values(), ""), train, **fields)


def _build_pair(text: str, label: str, label_map: LabelMap) -> tuple[str, str]:
    """Return the stripped text and its class name. `_parse_lines` adds the file and line to an error's message."""
    text, label = text.strip(), label.strip()
    if label not in label_map:
        raise VptError(f"the label {label!r} is not one of {format_list(label_map)}")
    if not text:
        raise VptError("the text is blank")
    return text, label_map[label]


def _parse_json_fields(line: str, *keys: str) -> list[str]:
    record = json.loads(line)
    return ["" if record[key] is None else str(record[key]).strip() for key in keys]


def _read_json_fields(path: Path, *keys: str) -> Iterator[Any]:
    """Return an iterator over the values of `keys` in each record of a JSON Lines file."""
    return _parse_lines(path, lambda line: _parse_json_fields(line, *keys), f"a JSON object with {' and '.join(keys)}")


def _read_json_examples(path: Path, text_key: str, label_map: LabelMap) -> Examples:
    def parse_line(line: str) -> tuple[str, str]:
        text, label = _parse_json_fields(line, text_key, "label")
        return _build_pair(text, label, label_map)

    return Examples.from_pairs(_parse_lines(path, parse_line, f"a JSON object with {text_key} and label"))


def _parse_lines[T](
    path: Path, parse_line: Callable[[str], T], expected_format: str, may_have_header: bool = False
) -> Iterator[T]:
    """Yield each non-blank line, parsed. Raise `VptError` with the line number if a line is malformed.

    With `may_have_header`, the first line is skipped unless it starts with a digit.
    """
    row_count = 0
    with path.open("rb") as file:  # binary mode splits only at \n; the texts contain U+2028 and stray \r
        for line_number, raw_line in enumerate(file, 1):
            try:
                line = raw_line.decode("utf-8-sig").strip("\r\n")
                if not line.strip() or (may_have_header and line_number == 1 and not line.lstrip()[0].isdigit()):
                    continue
                row_count += 1
                yield parse_line(line)
            except VptError as error:
                raise VptError(f"{path}, line {line_number}: {error}.") from None
            except UnicodeDecodeError:
                raise VptError(f"{path}, line {line_number}: not valid UTF-8, which this dataset uses.") from None
            except ValueError, KeyError, TypeError:
                raise VptError(
                    f"{path}, line {line_number}: expected {expected_format}, found {line[:60]!r}."
                ) from None
    if not row_count:
        raise VptError(f"{path} has no rows.")


def _iterate_first_lines(source: Path) -> Iterator[tuple[Path, str]]:
    """Yield the path and the first line of each non-hidden .txt file in a directory or a ZIP archive."""
    if source.is_dir():
        for path in source.glob("*/[!.]*.txt"):
            yield path, _read_first_line(path.open("rb"))
        return
    try:
        # The archive's member names are UTF-8, but it does not set the UTF-8 flag.
        with zipfile.ZipFile(source, metadata_encoding="utf-8") as archive:
            for name in archive.namelist():
                if (path := Path(name)).match("[!.]*.txt"):
                    yield path, _read_first_line(archive.open(name))
    except zipfile.BadZipFile as error:
        raise VptError(f"{source} is damaged ({error}). Delete it to download it again.") from None


def _read_first_line(file: IO[bytes]) -> str:
    """Return the first line of `file`, and close it."""
    with file:
        return file.readline().decode("utf-8-sig", "replace").strip()


def _extract_flat(archive_path: Path, directory: Path) -> None:
    """Extract a ZIP archive's files into `directory` by base name, skipping hidden files and existing ones."""
    with zipfile.ZipFile(archive_path) as archive:
        for member in archive.infolist():
            target = directory / Path(member.filename).name
            if member.is_dir() or target.name.startswith(".") or target.exists():
                continue
            with (
                write_atomically(target) as temporary_path,
                archive.open(member) as member_file,
                temporary_path.open("wb") as output_file,
            ):
                shutil.copyfileobj(member_file, output_file)

"""Conversion between the library's types, and the data frames and images that the catalog stores."""

import io

import pandas as pd
from PIL import Image

from vpt_pipeline.data.examples import Classes, Corpus, Examples


def build_examples_frame(examples: Examples) -> pd.DataFrame:
    return pd.DataFrame({"text": examples.texts, "label": examples.labels}, dtype="str")


def build_splits_frame(**splits: Examples | list[str]) -> pd.DataFrame:
    """Return the columns `split`, `text` and `label`. A split that is a list of texts gets empty labels."""
    frames = []
    for name, split in splits.items():
        frame = build_examples_frame(split if isinstance(split, Examples) else Examples(split, [""] * len(split)))
        frame.insert(0, "split", name)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True).astype("str")


def build_corpus_frame(corpus: Corpus) -> pd.DataFrame:
    """Return the corpus's rows. The parameters for splitting them are in `attrs`, which Parquet stores."""
    frame = build_splits_frame(
        train=corpus.train, validation=corpus.validation, test=corpus.test, unlabelled=corpus.unlabelled
    )
    frame.attrs = {"split_ratios": list(corpus.split_ratios), "min_train_per_class": corpus.min_train_per_class}
    return frame


def get_examples(frame: pd.DataFrame, split: str | None = None) -> Examples:
    """Return the rows of `split`, or all rows if it is None."""
    rows = frame[frame["split"] == split] if split else frame
    return Examples(rows["text"].tolist(), rows["label"].tolist())


def build_corpus(frame: pd.DataFrame, classes: Classes) -> Corpus:
    """Invert `build_corpus_frame`."""
    return Corpus(
        classes,
        get_examples(frame, "train"),
        get_examples(frame, "validation"),
        get_examples(frame, "test"),
        get_examples(frame, "unlabelled").texts,
        tuple(frame.attrs["split_ratios"]),
        frame.attrs["min_train_per_class"],
    )


def decode_png(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png))

import json
import shutil
from functools import partial

import pytest

from vpt_pipeline.config.paths import RESOURCE_ROOT
from vpt_pipeline.config.resolution import merge_configs
from vpt_pipeline.pipelines.config_loader import SettingsLoader
from vpt_pipeline.pipelines.study.nodes import describe_datasets
from vpt_pipeline.settings import CONFIG_LOADER_ARGS
from vpt_pipeline.study.design import Study
from vpt_pipeline.study.plan import create_plan

CLASS_NAMES = ["体育", "财经", "科技"]


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _disable_hub_requests(monkeypatch):
    """The cost estimate would otherwise download the config.json of the design's models."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def format_lines(template, rows):
    return "\n".join(template.format(text=text, label=label) for text, label in rows)


def format_json_lines(objects):
    return "\n".join(map(json.dumps, objects))


@pytest.fixture(scope="session")
def data_dir(demo_table, tmp_path_factory):
    """A directory with three classes of the demo table, in the file format of each of the study's datasets."""
    examples = demo_table[demo_table.label.isin(CLASS_NAMES)]
    rows = list(zip(examples.text, map(CLASS_NAMES.index, examples.label), strict=True))
    contents = {
        f"thucnews/THUCNews/{CLASS_NAMES[label]}/{index}.txt": text for index, (text, label) in enumerate(rows)
    } | {
        "thucnews10/dev.txt": format_lines("{text}\t{label}", rows),
        "toutiao/toutiao_cat_data.txt": format_lines("1_!_10{label}_!_tag_!_{text}_!_", rows),
        "iflytek/labels.json": format_json_lines(
            {"label": label, "label_des": name} for label, name in enumerate(CLASS_NAMES)
        ),
        "tnews/unlabeled.json": json.dumps({"sentence": "没有标签"}),
        "csldcp/labels_all.txt": "\n".join(CLASS_NAMES),
    }
    splits = [("train", "train_0", rows[:36]), ("dev", "dev_0", rows[36:60]), ("test", "test_public", rows[60:])]
    for split, fewclue_split, split_rows in splits:
        contents[f"inews/{split}.txt"] = format_lines("{label}_!_id_!_{text}_!_", split_rows)
        contents[f"news_sentiment/{split}.csv"] = "title,label\n" + format_lines("{text},{label}", split_rows)
        contents[f"iflytek/{split}.json"] = format_json_lines(
            {"sentence": text, "label": label} for text, label in split_rows
        )
        contents[f"tnews/{fewclue_split}.json"] = format_json_lines(
            {"sentence": text, "label": 100 + label} for text, label in split_rows
        )
        contents[f"csldcp/{fewclue_split}.json"] = format_json_lines(
            {"content": text, "label": CLASS_NAMES[label]} for text, label in split_rows
        )
    directory = tmp_path_factory.mktemp("data")
    for relative_path, content in contents.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    return directory


def copy_conf(directory):
    return shutil.copytree(RESOURCE_ROOT / "conf", directory / "conf", ignore=shutil.ignore_patterns("local"))


@pytest.fixture
def conf_directory(tmp_path):
    """A copy of the project's conf/ that a test may modify."""
    return copy_conf(tmp_path)


def build_plan(conf_directory, data_dir, overrides=(), env=None):
    runtime_params = merge_configs({"data_dir": data_dir}, dict(overrides))
    loader = SettingsLoader(str(conf_directory), env, runtime_params=runtime_params, **CONFIG_LOADER_ARGS)
    study = Study.from_json(loader["globals"]["study"]["content"])
    return create_plan(study, describe_datasets(study))


@pytest.fixture
def make_plan(conf_directory, data_dir):
    return partial(build_plan, conf_directory, data_dir)


@pytest.fixture(scope="session")
def default_plan(data_dir, tmp_path_factory):
    """The result of `make_plan()`, which is shared because it takes over a second."""
    return build_plan(copy_conf(tmp_path_factory.mktemp("default_plan")), data_dir)

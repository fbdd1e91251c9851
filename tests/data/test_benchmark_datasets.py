"""The test files are synthetic: they have the benchmarks' formats, but none of their data."""

import hashlib
import io
import json
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vpt_pipeline import VptError
from vpt_pipeline.config.resolution import load_default_config, resolve_settings
from vpt_pipeline.config.settings import DownloadSource
from vpt_pipeline.data.benchmark_datasets import DatasetDirectory
from vpt_pipeline.data.corpus import load_corpus, locate_dataset

ARTICLES = {
    "THUCNews/体育/1.txt": "主队获胜\n　　正文",
    "THUCNews/星座/2.txt": "本周运势\r\n正文",
    "THUCNews/体育/._1.txt": "\0\5",
}
INEWS_FILES = {"train.txt": "label_!_id_!_title_!_txt\n0_!_a_!_喜报_!_正文", "dev.txt": "1_!_b_!_通知_!_正文"}
FEWCLUE_STEMS = ("train_2", "dev_2", "test_public")


def build_json_lines(*records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)


def build_zip_archive(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.fixture
def load_dataset(tmp_path):
    """Return a function that writes a dataset's files and loads them, with downloads disabled."""

    def load(dataset, files, split=0):
        for name, content in files.items():
            path = tmp_path / dataset / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = resolve_settings({"dataset": dataset, "data_dir": tmp_path, "split": split})
        path, spec = locate_dataset(settings, load_default_config("datasets"))
        offline_source = spec.source.model_copy(update={"url": "unsupported://"})
        return load_corpus(path, spec.model_copy(update={"source": offline_source}), settings)

    return load


@pytest.mark.parametrize("files", [ARTICLES, {"THUCNews.zip": build_zip_archive(ARTICLES)}], ids=["directory", "zip"])
def test_thucnews_reads_titles(load_dataset, files):
    corpus = load_dataset("thucnews", files)
    assert dict(corpus.train.iterate_pairs()) == {"主队获胜": "体育", "本周运势": "星座"}
    assert len(corpus.classes) == 14


def test_thucnews10_pools_the_existing_files(load_dataset):
    corpus = load_dataset("thucnews10", {"dev.txt": "\ufeff降息\t0\r\n", "test.txt": "夺\t冠\t7"})
    assert dict(corpus.train.iterate_pairs()) == {"降息": "财经", "夺\t冠": "体育"}


def test_toutiao_splits_records_only_at_newlines(load_dataset):
    corpus = load_dataset(
        "toutiao",
        {"toutiao_cat_data.txt": "1_!_107_!_news_car_!_新车\u2028上市_!_\n2_!_114_!_stock_!_涨停_!_a,b"},
    )
    assert dict(corpus.train.iterate_pairs()) == {"新车\u2028上市": "汽车", "涨停": "股票"}


def test_inews_joins_title_and_body(load_dataset):
    corpus = load_dataset("inews", INEWS_FILES | {"test.txt": "2_!_c_!_事故_!_正文\n0_!_d_!_好事_!_"})
    assert list(corpus.train.iterate_pairs()) == [("喜报 正文", "正面")]
    assert (corpus.validation.labels, corpus.test.labels) == (["中性"], ["负面", "正面"])


def test_inews_rejects_a_test_set_with_a_constant_label(load_dataset):
    with pytest.raises(VptError, match=r"test\.txt has the same label"):
        load_dataset("inews", INEWS_FILES | {"test.txt": "0_!_c_!_事故_!_正文\n0_!_d_!_好事_!_"})


def test_news_sentiment_reads_titles(load_dataset):
    header = ",id,title,content,label\n"
    files = {"train.csv": f"{header}7,a,喜报,正文,0\n", "dev.csv": f"{header}8,b,事故,正文,2\n"}
    corpus = load_dataset("news_sentiment", files)
    assert list(corpus.train.iterate_pairs()) == [("喜报", "正面")]
    assert list(corpus.test.iterate_pairs()) == [("事故", "负面")]


def test_iflytek_uses_dev_as_the_test_set(load_dataset):
    labels = build_json_lines({"label": "0", "label_des": "打车"}, {"label": "1", "label_des": "地图导航"})
    train = build_json_lines({"label": "0", "sentence": "叫车"})
    dev = build_json_lines({"label": 1, "sentence": "找路"})
    corpus = load_dataset("iflytek", {"labels.json": labels, "train.json": train, "dev.json": dev})
    assert (corpus.train.labels, corpus.test.labels) == (["打车"], ["地图导航"])


def test_csldcp_reads_the_selected_split(load_dataset):
    files = {f"{stem}.json": build_json_lines({"content": stem, "label": "畜牧学/兽医学"}) for stem in FEWCLUE_STEMS}
    corpus = load_dataset("csldcp", files | {"labels_all.txt": "数学\n畜牧学/兽医学"}, split=2)
    assert (*corpus.train.texts, *corpus.validation.texts, *corpus.test.texts) == FEWCLUE_STEMS


def test_tnews_maps_labels_and_reads_unlabelled_texts(load_dataset):
    files = {f"{stem}.json": build_json_lines({"sentence": stem, "label": 103}) for stem in FEWCLUE_STEMS}
    corpus = load_dataset("tnews", files | {"unlabeled.json": build_json_lines({"sentence": "无标签"})}, split=2)
    assert (corpus.train.labels, corpus.unlabelled) == (["体育"], ["无标签"])


@pytest.mark.parametrize(
    ("content", "expected_pattern"),
    [
        ("好\t0\n没有标签", "line 2: expected a title"),
        ("好\t12", "line 1: the label '12'"),
        ("好\t0".encode("gbk"), "line 1: .*UTF-8"),
    ],
)
def test_malformed_line_is_reported_with_its_number(load_dataset, content, expected_pattern):
    with pytest.raises(VptError, match=expected_pattern):
        load_dataset("thucnews10", {"dev.txt": content})


@pytest.fixture
def server_url(tmp_path):
    """Serve a.txt and all.zip on the loopback interface."""
    directory = tmp_path / "served"
    directory.mkdir()
    (directory / "a.txt").write_text("rows")
    (directory / "all.zip").write_bytes(build_zip_archive({"inner/train.txt": "zipped rows"}))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_missing_file_is_downloaded(server_url, tmp_path):
    source = DownloadSource(url=server_url, files={"a.txt": hashlib.sha256(b"rows").hexdigest()})
    assert DatasetDirectory(tmp_path / "data", source).fetch_file("a.txt").read_text() == "rows"


def test_downloaded_archive_is_extracted_without_its_directories(server_url, tmp_path):
    source = DownloadSource(url=server_url, files={"all.zip": None}, unzip=True)
    assert DatasetDirectory(tmp_path / "data", source).fetch_file("train.txt").read_text() == "zipped rows"


def test_missing_file_without_a_url_is_an_error(tmp_path):
    with pytest.raises(VptError, match=r"dev\.csv .* no download URL"):
        DatasetDirectory(tmp_path, DownloadSource(url="", files={})).fetch_file("dev.csv")


@pytest.mark.parametrize("files", [{"a.txt": "0" * 64}, {"a.txt": None, "absent.txt": None}], ids=["checksum", "404"])
def test_failed_download_names_the_url_and_directory_and_installs_no_file(server_url, tmp_path, files):
    directory = tmp_path / "data"
    with pytest.raises(VptError) as error:
        DatasetDirectory(directory, DownloadSource(url=server_url, files=files)).fetch_any(*files)
    assert f"{server_url}a.txt" in str(error.value)
    assert str(directory) in str(error.value)
    assert not (directory / "a.txt").exists()

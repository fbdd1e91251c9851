import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from server_process import send_request, spawn_server
from synthetic_data import CLASS_NAMES, make_single_label_rows

from vpt_pipeline.classifier.persistence import load_model
from vpt_pipeline.web import prediction_app
from vpt_pipeline.web.prediction_app import RequestBatcher, create_prediction_app

LIGHT_INSTALL_PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "kedro", "mlflow", "dask", "matplotlib"]))
from vpt_pipeline.cli import cli
cli()
"""
TEXT = "主队绝杀夺得冠军，央行降准"


@pytest.fixture(scope="module")
def model_directory(distillation_directory):
    return distillation_directory / "student"


@pytest.fixture(scope="module")
def base_url(model_directory):
    with spawn_server("serve", model_directory, program=("-c", LIGHT_INSTALL_PROGRAM)) as (_, url):
        yield url


@pytest.fixture
def asgi_client(model_directory):
    app = create_prediction_app(load_model(model_directory))
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1")


@pytest.mark.slow
def test_concurrent_requests_match_the_predict_command(run_cli, model_directory, base_url):
    texts = [*make_single_label_rows(CLASS_NAMES, 60, seed=3)[0], " ", "N/A"]
    lines = run_cli("predict", model_directory, "--format=jsonl", stdin_content="\n".join(texts)).splitlines()
    expected = [{name: value for name, value in json.loads(line).items() if name != "text"} for line in lines]
    spans = [slice(start, start + size) for start in range(0, 180, 9) for size in (0, 1, 100)]
    with ThreadPoolExecutor(32) as executor:
        responses = list(executor.map(lambda span: send_request(f"{base_url}/predict", {"texts": texts[span]}), spans))
    assert responses == [(200, {"predictions": expected[span]}) for span in spans]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected_status", "expected_detail"),
    [
        pytest.param(b'{"texts": ["a",', 400, "Invalid JSON", id="truncated"),
        pytest.param(b"", 400, "Invalid JSON", id="empty"),
        pytest.param('{"texts": ["主队"]}'.encode("gb18030"), 400, "Invalid JSON", id="not UTF-8"),
        pytest.param(b'{"texts": ["\\ud83d"]}', 400, "Invalid JSON", id="lone surrogate"),
        pytest.param({"text": "a"}, 422, "texts: Field required", id="missing key"),
        pytest.param({"texts": "a"}, 422, "valid array", id="not an array"),
        pytest.param({"texts": ["a", 3]}, 422, "texts.1", id="not a string"),
        pytest.param({"texts": ["a"] * 1001}, 413, "at most 1000", id="too many texts"),
        pytest.param({"texts": ["a" * 2**22]}, 413, "4,194,304 bytes", id="too many bytes"),
    ],
)
def test_invalid_request_gets_status_and_detail(base_url, body, expected_status, expected_detail):
    status, response = send_request(f"{base_url}/predict", body)
    assert status == expected_status
    assert expected_detail in response["detail"]


@pytest.mark.slow
def test_health_reports_limits(base_url):
    _, response = send_request(f"{base_url}/health")
    assert response["limits"] == {"texts": 1000, "bytes": 2**22, "characters": 4000}


@pytest.mark.slow
def test_unknown_host_is_rejected_by_default(base_url):
    assert send_request(f"{base_url}/health", Host="another.example")[0] == 400


@pytest.mark.slow
def test_openapi_schema_lists_prediction_columns(base_url):
    _, schema = send_request(f"{base_url}/openapi.json")
    assert "third_confidence" in schema["components"]["schemas"]["Prediction"]["properties"]


@pytest.mark.slow
def test_documentation_assets_are_served_locally(base_url):
    _, html = send_request(f"{base_url}/docs")
    asset_paths = re.findall(r'(?:src|href)="([^"]+)"', html.decode())
    assert [send_request(base_url + path)[0] for path in asset_paths] == [200] * 3


@pytest.mark.slow
def test_explanation_matches_the_predict_command(run_cli, model_directory, asgi_client):
    expected = json.loads(run_cli("predict", model_directory, "--text", TEXT, "--explain", "--format=jsonl"))
    response = asyncio.run(asgi_client.post("/explain", json={"text": TEXT}))
    assert response.json()["words"] == expected["explanation"].split(" | ")


@pytest.mark.slow
def test_fifth_pending_explanation_gets_503(asgi_client, monkeypatch):
    first_response_received = threading.Event()

    def explain_after_first_response(model, texts):
        assert first_response_received.wait(20)
        return [texts]

    async def collect_statuses():
        requests = [asgi_client.post("/explain", json={"text": TEXT}) for _ in range(5)]
        statuses = []
        for response in asyncio.as_completed(requests):
            statuses.append((await response).status_code)
            first_response_received.set()
        return statuses

    monkeypatch.setattr(prediction_app, "explain_predictions", explain_after_first_response)
    assert asyncio.run(collect_statuses()) == [503, 200, 200, 200, 200]


def test_batcher_recovers_from_an_error_and_combines_concurrent_requests():
    batch_sizes = []

    def invert_lengths(texts):
        batch_sizes.append(len(texts))
        return [1 / len(text) for text in texts]

    async def send_requests():
        batcher = RequestBatcher(invert_lengths)
        with pytest.raises(ZeroDivisionError):
            await batcher.predict([""])
        return await asyncio.gather(batcher.predict(["a"] * 100), batcher.predict(["ab"]), batcher.predict(["abcd"]))

    assert asyncio.run(send_requests()) == [[1] * 100, [0.5], [0.25]]
    assert batch_sizes == [1, 66, 36]

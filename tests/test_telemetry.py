import os
import subprocess
import sys

import pytest

# The hook stops the import, so no library is initialized and a regression sends nothing.
PRINT_TELEMETRY_VARIABLES_SCRIPT = """
import os, sys
def stop_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(*(f"{name}={value}" for name, value in os.environ.items() if "TELEMETRY" in name), flush=True)
        os._exit(0)
sys.addaudithook(stop_import)
from vpt_pipeline.encoders.onnx_runtime import open_session
open_session(b"")
"""


@pytest.mark.slow
def test_telemetry_is_disabled_before_onnx_runtime_is_imported():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_TELEMETRY_VARIABLES_SCRIPT], env=environment, text=True
    )
    assert set(output.split()) == {
        "ORT_DISABLE_TELEMETRY=1",
        "HF_HUB_DISABLE_TELEMETRY=1",
        "KEDRO_DISABLE_TELEMETRY=true",
        "MLFLOW_DISABLE_TELEMETRY=true",
    }

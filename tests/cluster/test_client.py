import subprocess
import sys

import pytest

PROGRAM = """
import logging
logging.basicConfig()  # before Dask is imported, as in `kedro`
if __name__ == "__main__":
    from vpt_pipeline.cluster.client import open_dask_client
    with open_dask_client(None, 1) as client:
        print(client.submit(abs, -3).result())
"""


@pytest.mark.slow
def test_workers_log_nothing_if_logging_is_configured_before_dask_is_imported(tmp_path):
    program_path = tmp_path / "program.py"
    program_path.write_text(PROGRAM)
    process = subprocess.run([sys.executable, program_path], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("3\n", "")

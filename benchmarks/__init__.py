"""Benchmark scripts. Each writes records to results/, from which tables.py generates the tables in the docs."""

import vpt_pipeline  # noqa: F401  # disables telemetry before a script imports ONNX Runtime

import os
from types import SimpleNamespace

import psutil
import pytest

from vpt_pipeline.config import resources
from vpt_pipeline.encoders.quantized_cache import should_quantize

GIB = 2**30
CGROUP_LAYOUTS = {
    "v2 container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 4 * GIB}),
    "v2 limit on an ancestor": (
        "0::/job/step",
        {
            "job/cpu.max": "300000 100000",
            "job/memory.max": 4 * GIB,
            "job/step/cpu.max": "max 100000",
            "job/step/memory.max": "max",
        },
    ),
    "v1 container": (
        "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n1:cpuset:/other",
        {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 4 * GIB},
    ),
}
UNLIMITED_CGROUP_FILES = {
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2**63 - 4096,
}


@pytest.fixture
def mount_cgroups(tmp_path, monkeypatch):
    """Simulate a host with 64 cores and 256 GiB, and the given cgroup files."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB, available=200 * GIB))
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROCESS_CGROUPS_PATH", tmp_path / "memberships")

    def mount(memberships, files):
        for name, content in (files | {"memberships": memberships}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return mount


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_cgroup_limits_cpu_count_memory_and_thread_pools(mount_cgroups, layout):
    mount_cgroups(*CGROUP_LAYOUTS[layout])
    resources.limit_thread_pools()
    assert (resources.get_cpu_count(), resources.get_memory_limit()) == (3, 4 * GIB)
    assert resources.get_available_memory() < 4 * GIB
    assert os.environ["OMP_NUM_THREADS"] == "3"


@pytest.mark.parametrize("has_cgroups", [False, True])
def test_host_resources_apply_without_cgroup_limits(mount_cgroups, has_cgroups):
    if has_cgroups:
        mount_cgroups("4:memory:/\n2:cpu:/\n0::/", UNLIMITED_CGROUP_FILES)
    resources.limit_thread_pools()
    assert (resources.get_cpu_count(), resources.get_available_memory()) == (64, 200 * GIB)
    assert "OMP_NUM_THREADS" not in os.environ


def test_large_encoder_is_not_quantized_under_a_low_memory_limit(mount_cgroups):
    dimensions = {"hidden_size": 1024, "num_hidden_layers": 24, "vocab_size": 30522, "intermediate_size": 4096}
    encoder = SimpleNamespace(
        compute=SimpleNamespace(precision="auto", device="cpu"),
        checkpoint=SimpleNamespace(config={"model_type": "bert", **dimensions}),
    )
    assert should_quantize(encoder)
    mount_cgroups(*CGROUP_LAYOUTS["v2 container"])
    assert not should_quantize(encoder)

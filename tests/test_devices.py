"""Device selection and tensor placement, tested with fake GPUs."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from fake_cuda import FAKE_GPU, FakeCudaMode

from benchmarks.gpu_check import compare_on_demo
from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders import devices, precision, pretrained
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.instructed import InstructedEncoder
from vpt_pipeline.methods import METHODS
from vpt_pipeline.methods.baselines import networks

NO_KERNEL_IMAGE = torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory.")


@pytest.fixture
def one_epoch_settings(tiny_settings):
    epochs = {f"{method}.epochs": 1 for method in ("pet", "p_tuning", "lm_bff", "efl")}
    return tiny_settings | epochs | {"compute.precision": "float32"}


@pytest.fixture
def fake_cuda(monkeypatch, empty_cache):
    """Load every model onto `FAKE_GPU`."""
    for module in (pretrained, networks):
        monkeypatch.setattr(module, "resolve_device", lambda name: FAKE_GPU)
    with FakeCudaMode() as mode:
        yield mode


@pytest.fixture
def install_gpus(monkeypatch, empty_cache):
    """Patch `torch.cuda` to report one GPU per argument: the error that an allocation raises, or None if it works."""
    create_ones = torch.ones
    current_indices = [0]

    def install(*errors):
        def create_ones_or_raise(*size, device=None, **options):
            if device is not None and torch.device(device).type == "cuda":
                if error := errors[device.index]:
                    raise error
                device = "cpu"
            return create_ones(*size, device=device, **options)

        monkeypatch.setattr(torch, "ones", create_ones_or_raise)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.cuda, "set_device", current_indices.append)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current_indices[-1])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (6, 1) if errors[gpu.index] else (9, 0))
        monkeypatch.setattr(precision, "_has_cuda_driver", lambda: True)
        clear_process_caches()

    yield install
    clear_process_caches()


def clear_process_caches():
    devices._find_working_device.cache_clear()
    precision._probe_device.cache_clear()


def test_fake_cuda_rejects_mixed_devices_and_numpy_conversion(fake_cuda):
    gpu_tensor = torch.ones(2).to(FAKE_GPU)
    assert (2 * gpu_tensor).cpu().numpy().tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=r"add.*GPU.*CPU"):
        gpu_tensor + torch.ones(2)
    with pytest.raises(TypeError, match="NumPy"):
        (2 * gpu_tensor).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*sorted(METHODS.keys() - {"tfidf"}), "stitched", "augmented"])
def test_fit_and_predict_never_mix_devices(fake_cuda, one_epoch_settings, tiny_checkpoints, demo_table, name):
    vpt_variants = {
        "stitched": {
            "backbone": tiny_checkpoints["cloze"],
            "image_encoder": tiny_checkpoints["siglip"],
            "tuning.class_chunk": 2,
        },
        "augmented": {"inversion.augment": True, "inversion.smooth": True, "inversion.objective": "contrastive"},
    }
    method = "vpt" if name in vpt_variants else name
    classifier = FewShotClassifier(method, settings=one_epoch_settings | vpt_variants.get(name, {}))
    classifier.fit(demo_table.text[:12], demo_table.label[:12])
    assert classifier.predict_proba(demo_table.text[12:15]).sum(axis=1) == pytest.approx(1)
    assert fake_cuda.gpu_operation_count > 100


@pytest.mark.parametrize(("dtype_name", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-3)])
def test_a_padded_instructed_batch_matches_single_texts(fake_cuda, tiny_checkpoints, demo_table, dtype_name, tolerance):
    compute = resolve_settings({"compute.precision": dtype_name}).compute
    encoder = InstructedEncoder(Checkpoint.find(tiny_checkpoints["sentence"]), compute, "Query: ")
    sequences = encoder.tokenize([demo_table.text[0][:2], demo_table.text[1], demo_table.text[2] * 2])
    ids, mask = encoder.token_template.build_batch(sequences)
    assert not mask.all()
    for sequence, actual in zip(sequences, l2_normalize(encoder.network.run(ids, mask)), strict=True):
        [expected] = l2_normalize(encoder.network.run(*encoder.token_template.build_batch([sequence])))
        assert actual == pytest.approx(expected, abs=tolerance)
    assert fake_cuda.gpu_operation_count > 100


@pytest.mark.slow
def test_a_fit_on_the_cpu_does_not_initialize_cuda(one_epoch_settings, demo_table, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # reading either GPU's random state would raise
    classifier = FewShotClassifier("pet", settings=one_epoch_settings | {"compute.device": "cpu"})
    assert len(classifier.fit(demo_table.text[:6], demo_table.label[:6]).classes_) == 6


def test_loading_a_model_disables_hub_kernels(tiny_checkpoints, monkeypatch):
    use_kernels_values = []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda model, value, *_: use_kernels_values.append(value)
    )
    pretrained.load_pretrained_model("AutoModelForMaskedLM", Checkpoint.find(tiny_checkpoints["cloze"]))
    assert use_kernels_values == [False]


@pytest.mark.parametrize("error", [NO_KERNEL_IMAGE, OUT_OF_MEMORY])
def test_auto_fits_on_the_cpu_and_warns_once_if_no_gpu_works(install_gpus, tiny_settings, demo_table, caplog, error):
    def fit_and_predict(device_name):
        classifier = FewShotClassifier(settings=tiny_settings | {"compute.device": device_name})
        return classifier.fit(demo_table.text[:12], demo_table.label[:12]).predict_proba(demo_table.text[12:15])

    install_gpus(error)
    assert devices.resolve_device("auto") == torch.device("cpu")
    assert fit_and_predict("auto") == pytest.approx(fit_and_predict("cpu"))
    assert sum(str(error).splitlines()[0] in message for message in caplog.messages) == 1


def test_explicit_cuda_reports_the_error_of_each_gpu(install_gpus):
    install_gpus(NO_KERNEL_IMAGE, OUT_OF_MEMORY)
    with pytest.raises(VptError, match=r"compute\.device.*cuda:0.*no kernel image.*cuda:1.*out of memory"):
        devices.resolve_device("cuda")


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_an_unsupported_gpu_is_skipped_for_a_supported_one(install_gpus, name):
    install_gpus(NO_KERNEL_IMAGE, None)
    device = devices.resolve_device(name)
    assert (device, devices.resolve_dtype("auto", device)) == (torch.device("cuda", 1), torch.bfloat16)


def test_a_fallback_to_the_cpu_is_not_cached_on_disk(install_gpus, monkeypatch):
    compute = resolve_settings({"compute.device": "auto"}).compute
    install_gpus(OUT_OF_MEMORY)
    assert precision.is_on_cpu(compute)
    install_gpus(None)
    monkeypatch.setattr(precision, "sys", SimpleNamespace(prefix=sys.prefix, modules={}))  # torch is not yet imported
    assert not precision.is_on_cpu(compute)


@pytest.mark.parametrize(
    ("errors", "expected_indices"), [((None, None), [0, 1, 0]), ((None, NO_KERNEL_IMAGE, None), [0, 2, 2])]
)
def test_workers_are_assigned_working_gpus_in_round_robin_order(install_gpus, errors, expected_indices):
    install_gpus(*errors)
    for worker_index, expected_index in enumerate(expected_indices):
        devices.assign_gpu("auto", worker_index)
        devices.assign_gpu("cpu", worker_index + 1)
        assert devices.resolve_device("auto") == torch.device("cuda", expected_index)


def test_a_gpu_without_native_bfloat16_uses_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (7, 5))
    assert devices.resolve_dtype("auto", torch.device("cuda")) == torch.float32


def test_the_hardware_description_counts_only_the_cores_within_the_quota(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "EPYC", "num_physical_cores": 64})
    monkeypatch.setattr(devices, "get_cpu_count", lambda: 4)
    assert devices.describe_hardware(resolve_settings({"compute.device": "cpu"}).compute) == "EPYC, 4 cores, float32"


@pytest.mark.skipif(torch.mps.is_available(), reason="MPS is available")
def test_an_unavailable_device_is_rejected():
    with pytest.raises(VptError, match=r"compute\.device.*mps"):
        devices.resolve_device("mps")


@pytest.mark.slow
def test_the_gpu_check_passes_on_the_reference_device(one_epoch_settings):
    comparisons = list(compare_on_demo(one_epoch_settings, {"compute.device": "cpu"}))
    assert len(comparisons) == 9
    assert all(comparison.is_within_tolerance for comparison in comparisons)


@pytest.mark.slow
def test_the_gpu_check_fails_on_different_results(one_epoch_settings, tiny_checkpoints):
    comparisons = compare_on_demo(one_epoch_settings, {"backbone": tiny_checkpoints["other_siglip"]})
    assert not next(comparisons).is_within_tolerance

import gc
import os

import pytest

# Tests run in parallel, and BLAS threads that outnumber the cores spend their time spinning.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Every test really compiles, unless it sets a cache folder of its own.
os.environ["MESHLOOM_CACHE_DIR"] = "off"
# Padding and launches depend on the width of a vector, and counts of them must hold on any machine.
os.environ.setdefault("MESHLOOM_CPU", "avx2")


def pytest_addoption(parser):
    parser.addoption("--mock-gpu", action="store_true", help="run `gpu` tests on a mock driver")
    parser.addoption(
        "--mock-follows",
        action="store_true",
        help="leave out `interpret` cases that a run with --mock-gpu will cover",
    )


def can_mock():
    """A CUDA build of PyTorch has kernels of its own, which the mock cannot stand in for."""
    import torch

    return not (torch.version.cuda or torch.version.hip)


def is_mocked(config):
    return config.getoption("--mock-gpu") and can_mock()


def pytest_configure(config):
    if is_mocked(config):
        import mock_gpu

        mock_gpu.install()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Libraries and caches grow to millions of objects, which each full collection would scan."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def mock_driver(request):
    """For a `gpu` test that looks into the mock, whose list of events starts empty."""
    if not is_mocked(request.config):
        pytest.skip("needs --mock-gpu and a CPU build of PyTorch")
    from mock_gpu import devices

    devices.events.clear()
    return devices


@pytest.fixture
def without_padding():
    """Native code reads weights in their own layout, so their bytes are those of the model."""
    import meshloom as ml

    with ml.PassContext(config={"pack-weights.panel": 0}):
        yield


# Here the interpreter shows what the mock cannot: its own faults, and races between programs.
ALWAYS_INTERPRETED = "lowering", "runtime", "buffers", "fusion", "schedule"


def leave_to_mock(config, items, marked):
    slow = "slow", "slow_on_mock"
    mocked = {item.nodeid for item in marked if not any(map(item.get_closest_marker, slow))}
    covered = {
        item: None
        for item in items
        if (twin := item.nodeid.replace("interpret", "cuda")) != item.nodeid
        and twin in mocked
        and set(item.nodeid.split("/")).isdisjoint(ALWAYS_INTERPRETED)
    }
    config.hook.pytest_deselected(items=list(covered))
    items[:] = [item for item in items if item not in covered]


def pytest_unconfigure():
    """Triton's bindings would report all that is still frozen at exit as leaked."""
    gc.unfreeze()


def pytest_collection_modifyitems(config, items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if config.getoption("--mock-follows") and can_mock():
        leave_to_mock(config, items, marked)
    if marked:
        import torch

        if not torch.cuda.is_available():
            for item in marked:
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or --mock-gpu"))

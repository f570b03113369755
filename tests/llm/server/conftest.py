from pathlib import Path

import pytest
import tiny_server

import meshloom as ml


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """They share one compilation, so one process runs them all."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.xdist_group("server"))
            # The openai package says this of /v1/completions.
            item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tiny_server.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def generator(folder):
    sizes = {"context": tiny_server.CONTEXT, "slots": tiny_server.SLOTS}
    with ml.compile_generator(folder, **sizes, scoring=True, target="cpu") as made:
        yield made


@pytest.fixture(scope="module")
def server(generator):
    with tiny_server.serving(generator) as endpoint:
        yield endpoint

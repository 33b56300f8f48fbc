import pytest

from tests.stored.cases import lay_out


@pytest.fixture(scope="package")
def inputs(tmp_path_factory):
    with lay_out(tmp_path_factory.mktemp("stored")) as root:
        yield root


@pytest.fixture
def case(request, inputs, monkeypatch):
    """A test is parametrised with a `Case`, indirectly, and then runs among that case's inputs."""
    monkeypatch.chdir(inputs / request.param.folder)
    return request.param

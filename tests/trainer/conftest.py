import pytest

from tests.support.models import layout


@pytest.fixture
def one_rank():
    with layout():
        yield

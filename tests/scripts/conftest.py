import pytest

from support.projects import Checkout


@pytest.fixture
def small(tmp_path):
    return Checkout.small(tmp_path)

import pytest

from tests import support


@pytest.fixture(autouse=True)
def _needs_the_distributions_nginx():
    support.skip_if_modules_cannot_load(".so")

import pytest

from tests.core.toy import ToyService


@pytest.fixture
def toy(connect):
    with ToyService() as service:
        connect(service.connections())
        yield service

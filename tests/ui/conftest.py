import pytest

from tests.ui.database import airflow_tables


@pytest.fixture(scope="module")
def database():
    with airflow_tables() as database:
        yield database


@pytest.fixture
def make_cache():
    from mlfleet.ui.cache import Cache

    made = []

    def make(sources, **options):
        made.append(Cache(sources, **options))
        return made[-1]

    yield make
    for cache in made:
        cache.close()

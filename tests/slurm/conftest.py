import pytest
from airflow.sdk._shared.secrets_masker import reset_secrets_masker


@pytest.fixture(autouse=True)
def _forget_secrets():
    """Airflow compiles every secret that it has seen into one pattern, and each test brings a new private key."""
    yield
    reset_secrets_masker()

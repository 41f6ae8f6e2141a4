import pytest

LONG_RUNNING = {"postgres", "redis", "api-server", "scheduler", "dag-processor", "triggerer", "worker"}


def test_the_sandbox_starts_only_with_its_profile(compose):
    assert compose().keys() == LONG_RUNNING | {"migrate"}
    assert compose("--profile", "sandbox").keys() == LONG_RUNNING | {"migrate", "sandbox"}


def test_every_service_is_checked_and_only_the_ui_is_published_on_loopback(compose):
    services = compose("--profile", "sandbox")
    assert {name for name, service in services.items() if "healthcheck" in service} == LONG_RUNNING | {"sandbox"}
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])]
    assert published == [("api-server", "127.0.0.1")]


def test_no_secret_has_a_default(compose, tmp_path):
    lines = [line for line in (tmp_path / ".env").read_text().splitlines() if not line.startswith("#")]
    assert len(lines) == 7
    for missing in lines:
        (tmp_path / ".env").write_text("\n".join(line for line in lines if line != missing))
        with pytest.raises(ValueError, match=rf"{missing.partition('=')[0]}.*run make \.env"):
            compose()

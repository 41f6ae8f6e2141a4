"""The smallest model that an endpoint can serve: it answers each request with that request's body."""


def model_fn(model_dir: str) -> None:
    return None


def transform_fn(model: None, body: str | bytes, content_type: str, accept: str) -> tuple[str | bytes, str]:
    return body, content_type

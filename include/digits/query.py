"""Send the held-out digits to an endpoint, one a request, and compare its answers with the model's own."""

import argparse
import json
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import boto3
import numpy as np
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from serve import model_fn, predict_fn
from train import read_shards


def ask(client, pixels: np.ndarray) -> int | None:
    """Return the endpoint's digit, or None for an error."""
    body, began = ",".join(f"{value:g}" for value in pixels), time.perf_counter()
    try:
        reply = client.invoke_endpoint(
            EndpointName=os.environ["MLFLEET_ENDPOINT"], Body=body, ContentType="text/csv", Accept="application/json"
        )
        (digit,) = json.load(reply["Body"])
    except (BotoCoreError, ClientError, ValueError) as error:
        print(f"A request failed: {error}")
        return None
    print(f"latency={(time.perf_counter() - began) * 1000:.1f} ms")
    return digit


def write_junit(path: Path, differences: int, answered: int) -> None:
    suite = ElementTree.Element("testsuite", name="endpoint")
    case = ElementTree.SubElement(suite, "testcase", classname="endpoint", name="answers as the model does")
    if differences:
        ElementTree.SubElement(case, "failure", message=f"{differences} of {answered} answers differ")
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=210)
    args = parser.parse_args()

    numbers, images, labels = read_shards(Path(os.environ["SM_CHANNEL_TRAIN"]))
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(numbers % 5 == 0))[: args.requests]
    pixels, labels = images[chosen] * 16, labels[chosen]
    # The SDK's own retries would hide errors, and count their pauses as latency.
    settings = Config(retries={"total_max_attempts": 1}, region_name=os.environ.get("AWS_REGION"))
    client = boto3.client("sagemaker-runtime", config=settings)
    answers = [ask(client, row) for row in pixels]

    expected = predict_fn(pixels, model_fn(os.environ["SM_CHANNEL_MODEL"]))
    differences = sum(answer not in (None, own) for answer, own in zip(answers, expected, strict=True))
    print(f"errors={answers.count(None)}")
    print(f"accuracy={np.mean([answer == label for answer, label in zip(answers, labels, strict=True)]):.4f}")
    write_junit(Path(os.environ["SM_OUTPUT_DATA_DIR"]) / "junit.xml", differences, len(answers) - answers.count(None))


if __name__ == "__main__":
    main()

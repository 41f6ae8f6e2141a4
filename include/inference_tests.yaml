# yaml-language-server: $schema=matrix.schema.json
# Train on the digits, serve that model, and query it:  mlfleet test --matrix inference_tests.yaml
role: arn:aws:iam::123456789012:role/mlfleet-training  # It must also be allowed sagemaker:InvokeEndpoint.
pool_bucket: mlfleet-pool
artifacts: s3://mlfleet-artifacts/inference-tests
poll_interval: 1  # The example takes seconds. Leave this out on AWS, where an endpoint takes minutes.

variables:
  tag: 1.4-2-cpu-py3

defaults:
  owner: ml-platform
  image: 683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:1.4-2-cpu-py3
  instance_type: ml.m5.large
  junit: junit.xml
  timeout: 900
  channels:
    train: s3://mlfleet-data/digits/

tests:
  - name: train
    script: digits/train.py
    hyperparameters: {shuffle: true}
    metrics:
      accuracy: {min: 0.9}

  - name: serve
    needs: train
    endpoint:
      image: 683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:${tag}
      instance_type: ml.m5.large
      script: digits/serve.py
    script: digits/query.py
    metrics:
      accuracy: {min: 0.9}
      errors: {max: 0}
      latency: {take: p95, skip: 10, unit: ms, max: 250}
      endpoint_startup: {max: 900}

# yaml-language-server: $schema=matrix.schema.json
# This file is the suite's matrix: the list of its tests. Times are in seconds, and paths start from this folder.

# These three are placeholders that work in the sandbox. Put your own here before you run on AWS.
role: arn:aws:iam::123456789012:role/mlfleet-training
pool_bucket: mlfleet-pool
artifacts: s3://mlfleet-artifacts/training-tests

poll_interval: 1  # The example takes a second. Leave this out for jobs that take minutes.
prices: {ml.m5.large: 0.115}  # For an instance-hour.
variables: {steps: 200}  # A run can give another value, as in --set steps=5.

defaults:
  owner: my-team
  image: 683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:1.4-2-cpu-py3
  instance_type: ml.m5.large
  timeout: 600

tests:
  - name: fit-a-line
    script: example/train.py
    hyperparameters:
      steps: ${steps}
    metrics:
      loss: {max: 0.01}

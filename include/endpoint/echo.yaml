# One endpoint, in the shape that the Amazon provider's SageMakerEndpointOperator takes. `mlfleet verify` brings it up.
Model:
  ExecutionRoleArn: arn:aws:iam::123456789012:role/mlfleet-training
  PrimaryContainer:
    Image: 683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:1.4-2-cpu-py3
    Environment:
      SAGEMAKER_PROGRAM: echo.py
      SAGEMAKER_SUBMIT_DIRECTORY: s3://mlfleet-artifacts/code/echo/sourcedir.tar.gz
EndpointConfig:
  ProductionVariants:
    - {VariantName: AllTraffic, InstanceType: ml.m5.large, InitialInstanceCount: 1}
Endpoint:
  EndpointName: echo  # A prefix: each task instance adds its own suffix.
S3Operations:
  S3Upload:
    - {Path: endpoint/echo.py, Tar: true, Bucket: mlfleet-artifacts, Key: code/echo/sourcedir.tar.gz}

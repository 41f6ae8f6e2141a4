# One training job, in the shape of SageMaker's CreateTrainingJob. The train_once DAG runs it by default.
TrainingJobName: digits  # A prefix: each task instance adds its own suffix.
RoleArn: arn:aws:iam::123456789012:role/mlfleet-training
AlgorithmSpecification:
  TrainingImage: 683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:1.4-2-cpu-py3
  TrainingInputMode: File
  MetricDefinitions:
    - {Name: accuracy, Regex: "accuracy=([0-9.]+)"}
    - {Name: loss, Regex: "loss=([0-9.]+)"}
HyperParameters:
  sagemaker_program: train.py
  sagemaker_submit_directory: s3://mlfleet-artifacts/code/train-once/sourcedir.tar.gz
  epochs: 20
  shuffle: true
InputDataConfig:
  - ChannelName: train
    DataSource:
      S3DataSource: {S3DataType: S3Prefix, S3Uri: "s3://mlfleet-data/digits/"}
OutputDataConfig:
  S3OutputPath: s3://mlfleet-artifacts/models/
ResourceConfig:
  InstanceType: ml.m5.large
  InstanceCount: 1
  VolumeSizeInGB: 5
StoppingCondition:
  MaxRuntimeInSeconds: 1800
# Done before the job starts. A relative Path starts from the include folder.
S3Operations:
  S3Upload:
    - {Path: digits, Tar: true, Bucket: mlfleet-artifacts, Key: code/train-once/sourcedir.tar.gz}

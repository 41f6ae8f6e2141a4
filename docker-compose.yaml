# Airflow with Celery workers, on one host. Run `make .env` first; docs/deployment.md has the rest.
name: mlfleet

x-airflow: &airflow
  image: mlfleet-airflow
  pull_policy: never
  init: true
  restart: unless-stopped
  environment: &environment
    AIRFLOW__CORE__EXECUTOR: CeleryExecutor
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run make .env}
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__TEST_CONNECTION: Enabled
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/airflow
    AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
    AIRFLOW__CELERY__WORKER_CONCURRENCY: ${WORKER_CONCURRENCY:-4}
    AIRFLOW__API__BASE_URL: http://127.0.0.1:${AIRFLOW_PORT:-8080}
    AIRFLOW__API__SECRET_KEY: ${API_SECRET_KEY:?run make .env}
    AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run make .env}
    AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE: "true"
    AIRFLOW__MLFLEET__DEPLOYMENT: ${MLFLEET_DEPLOYMENT:?run make .env}
  volumes:
    - ./dags:/opt/airflow/dags:ro
    - ./include:/opt/airflow/include:ro
    - logs:/opt/airflow/logs
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-health: &health
  interval: 30s
  timeout: 20s
  retries: 5
  start_period: 90s

x-after-api-server: &after-api-server
  depends_on:
    api-server: {condition: service_healthy}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      # Over TCP, since the server that initialises the database listens on its socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]
      interval: 5s

  redis:
    image: redis:7.2
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?run make .env}"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  migrate:
    <<: *airflow
    build: .
    pull_policy: build
    restart: "no"
    command: [airflow, db, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *airflow
    environment:
      <<: *environment
      AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
      ADMIN_LOGIN: '{"admin": "${ADMIN_PASSWORD:?run make .env}"}'
    command:
      - sh
      - -c
      - >-
        (umask 077 && echo "$$ADMIN_LOGIN" > "$$AIRFLOW_HOME/simple_auth_manager_passwords.json.generated")
        && exec airflow api-server
    ports:
      - 127.0.0.1:${AIRFLOW_PORT:-8080}:8080
    healthcheck:
      <<: *health
      # The execution API is built on its first request. This way no task has to wait for that.
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/execution/health')"]
      interval: 10s

  scheduler:
    <<: [*after-api-server, *airflow]
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local, --allow-multiple, --limit, "10"]

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local, --allow-multiple, --limit, "10"]

  triggerer:
    <<: [*after-api-server, *airflow]
    command: [airflow, triggerer, --skip-serve-logs]
    deploy: {replicas: 2}
    healthcheck:
      <<: *health
      test: [CMD, airflow, jobs, check, --job-type, TriggererJob, --local, --allow-multiple, --limit, "10"]

  worker:
    <<: [*after-api-server, *airflow]
    # A container that restarts keeps its files, and a pid file left by a crash would stop the worker.
    command: [sh, -c, 'rm -f "$$AIRFLOW_HOME/airflow-worker.pid" && exec airflow celery worker --skip-serve-logs']
    deploy: {replicas: 2}
    stop_grace_period: 1m
    healthcheck:
      <<: *health
      test:
        - CMD-SHELL
        - celery --app airflow.providers.celery.executors.celery_executor.app inspect ping --destination "celery@$$(hostname)"

  sandbox:
    <<: *airflow
    profiles: [sandbox]
    command: [mlfleet, sandbox, --host, sandbox]
    healthcheck:
      <<: *health
      test: [CMD, test, -e, .sandbox/services/ready]
      interval: 5s

volumes:
  database:
  logs:

FROM python:3.11-slim-bookworm

RUN useradd --uid 50000 --create-home --home-dir /opt/airflow airflow

COPY pyproject.toml requirements.txt README.md /src/
COPY plugins /src/plugins
COPY dags /src/dags
COPY include /src/include
RUN pip install --no-cache-dir --constraint /src/requirements.txt "/src[all,production]" && rm -r /src

USER airflow
ENV AIRFLOW_HOME=/opt/airflow
WORKDIR /opt/airflow
# The logs folder must exist, so that a volume mounted there belongs to this user.
RUN mlfleet init /opt/airflow && mkdir logs

# MLflow on Postgres, and an S3 store with the buckets `videos` and `mlflow`. See docs/operations.md.
# MLflow has no log-in here, so ports open on loopback unless BIND_ADDRESS names a private address.
name: flowmark

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      # Over TCP, because a first start answers on the socket before it is ready.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 2s
      retries: 30
    restart: unless-stopped

  s3:
    build:
      # MinIO has withdrawn its images from Docker Hub.
      dockerfile_inline: |
        FROM mambaorg/micromamba:2
        USER root
        RUN micromamba install -y -n base -c conda-forge minio-server && micromamba clean -ay
    working_dir: /data
    command: [sh, -c, "mkdir -p videos mlflow && exec minio server . --address :9000"]
    environment:
      MINIO_ROOT_USER: ${AWS_ACCESS_KEY_ID:?choose a user name}
      MINIO_ROOT_PASSWORD: ${AWS_SECRET_ACCESS_KEY:?choose a password of 8 characters or more}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
    ports: ["${BIND_ADDRESS:-127.0.0.1}:9000:9000"]
    volumes: [s3:/data]
    restart: unless-stopped

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.11-slim-bookworm
        RUN pip install --no-cache-dir "mlflow>=3.19,<4" boto3 psycopg2-binary
        USER nobody
    working_dir: /tmp
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=s3://mlflow
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
      AWS_DEFAULT_REGION: us-east-1
      MLFLOW_S3_ENDPOINT_URL: http://s3:9000
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 30
    ports: ["${BIND_ADDRESS:-127.0.0.1}:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}
    restart: unless-stopped

volumes:
  postgres:
  s3:

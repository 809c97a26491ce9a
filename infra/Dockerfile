# One image for heads, GPU and CPU workers and the service. torch's wheels bring CUDA; nodes need only the driver.
#   docker build -f infra/Dockerfile -t flowmark:0.1.0 .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget, and Ray calls ps.
RUN apt-get update && apt-get install -y --no-install-recommends procps wget && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HF_HOME=/opt/huggingface HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0

# The dependencies take gigabytes, so they get a layer that outlasts changes to the code.
WORKDIR /src
COPY pyproject.toml .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
      > requirements.txt && pip install -r requirements.txt

COPY . .
RUN pip install --no-deps .

# Otherwise every new pod that trains or evaluates would download VGG-16.
RUN python -c "from flowmark.model.lpips import load_lpips; load_lpips()" \
    && useradd --create-home --uid 1000 flowmark && chown -R flowmark "$HF_HOME"

USER 1000
WORKDIR /home/flowmark
COPY jobs jobs
CMD ["flowmark", "--help"]

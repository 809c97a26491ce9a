# Two images. `cpu` has no torch, and runs archives and the service. `train` has all, with CUDA from torch's wheels.
#   docker build -f infra/Dockerfile --build-arg COMMIT=$(git rev-parse HEAD) --target cpu -t flowmark-cpu:0.2.0 .
#   docker build -f infra/Dockerfile --build-arg COMMIT=$(git rev-parse HEAD) --target train -t flowmark:0.2.0 .
FROM python:3.11-slim-bookworm AS cpu-libraries

# KubeRay's probes call wget, and Ray calls ps.
RUN apt-get update && apt-get install -y --no-install-recommends procps wget && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 flowmark
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0

# Installed from the project's description alone, the libraries get layers that outlast changes to the code.
WORKDIR /src
COPY pyproject.toml LICENSE ./
COPY flowmark/sample/CREDITS.txt flowmark/sample/
RUN touch README.md && pip install '.[cluster,sign]'

FROM cpu-libraries AS train-libraries
RUN pip install '.[train]'

FROM cpu-libraries AS cpu
COPY . .
RUN pip install --no-deps --force-reinstall .
ARG COMMIT
ENV FLOWMARK_IMAGE_COMMIT=$COMMIT
USER 1000
WORKDIR /home/flowmark
COPY jobs jobs
CMD ["flowmark", "--help"]

FROM train-libraries AS train
COPY . .
RUN pip install --no-deps --force-reinstall .
# Otherwise every new pod that trains or evaluates would download VGG-16.
ENV HF_HOME=/opt/huggingface HF_HUB_DISABLE_TELEMETRY=1
RUN python -c "from flowmark.model.lpips import load_lpips; load_lpips()" && chown -R flowmark "$HF_HOME"
ARG COMMIT
ENV FLOWMARK_IMAGE_COMMIT=$COMMIT
USER 1000
WORKDIR /home/flowmark
COPY jobs jobs
CMD ["flowmark", "--help"]

# serve deploy infra/serve.yaml
#
# Secrets never go in this file. Every node needs FLOWMARK_KEY and FLOWMARK_TOKEN in its environment, with
# MLFLOW_TRACKING_URI and the AWS variables. docs/service.md lists the settings under `args`.
http_options:
  host: 0.0.0.0 # Replicas refuse to start on this address without FLOWMARK_TOKEN.
  port: 8000
controller_options: # Makes the proxies pace uploads and downloads. It counts only when Serve first starts on a cluster.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: pipelines.service.proxy:pace
applications:
  - name: flowmark
    route_prefix: /
    import_path: pipelines.service.deployment:build
    args:
      model: models:/flowmark@champion
      ledger: [s3://videos/flowmark-ledger]
      allow: [s3://videos/marked]
      allow_read: [s3://videos/masters]
      min_replicas: 2
      max_replicas: 16
      workers: 2

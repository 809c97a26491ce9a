# The service, on a cluster of its own, at flowmark-serve-svc:8000. It follows @champion, so promote a model first.
# Needs the ConfigMap and Secrets of docs/operations.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: flowmark-service # KubeRay names head Services after this, so no RayCluster may share it.
spec:
  serveService:
    metadata: {name: flowmark-serve-svc}
    spec:
      ports: [{name: serve, port: 8000}]
  # The same as serve.yaml, which KubeRay cannot read from a file.
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    controller_options:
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
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: flowmark-ray}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image flowmark-cpu:0.2.0
              envFrom: &settings
                - configMapRef: {name: flowmark}
                - secretRef: {name: flowmark}
              resources:
                requests: &head {cpu: "2", memory: 8Gi}
                limits: *head
    workerGroupSpecs:
      # 16 replicas take half of this pool, which leaves the other half to batches.
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                envFrom: *settings
                env: # Uploads wait on the local disk, and a process cannot see its pod's limit there.
                  - name: FLOWMARK_DISK_BYTES
                    valueFrom: {resourceFieldRef: {resource: limits.ephemeral-storage}}
                resources:
                  requests: &worker {cpu: "8", memory: 24Gi, ephemeral-storage: 200Gi}
                  limits: *worker

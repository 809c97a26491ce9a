# For shards, training, evaluation and promotion. Both pools scale from nothing.
# Needs the ConfigMap and Secrets of docs/operations.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: flowmark
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: flowmark-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300 # Longer than the gap between two stages.
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # Jobs' drivers run here, and no other work.
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: head
            image: &image flowmark:0.2.0
            envFrom: &settings
              - configMapRef: {name: flowmark}
              - secretRef: {name: flowmark}
            resources:
              requests: &head {cpu: "4", memory: 16Gi}
              limits: *head
  workerGroupSpecs:
    # Eight trainers in one pod, so that they reach each other over NVLink. Each has 7 data workers beside it.
    # The nodes need NVIDIA driver 580 or later.
    - groupName: a100
      replicas: 0
      minReplicas: 0
      maxReplicas: 1
      labels: {flowmark/gpu: "true"} # Keeps archives on CPUs away.
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - key: nvidia.com/gpu.product
                        operator: In
                        values: [NVIDIA-A100-SXM4-40GB, NVIDIA-A100-SXM4-80GB]
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: *image
              envFrom: *settings
              env: &disk # Files on S3 pass through the local disk, and a process cannot see its pod's limit there.
                - name: FLOWMARK_DISK_BYTES
                  valueFrom: {resourceFieldRef: {resource: limits.ephemeral-storage}}
              resources:
                requests: &a100 {cpu: "64", memory: 512Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: "8"}
                limits: *a100
    - groupName: codecs
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: worker
              image: *image
              envFrom: *settings
              env: *disk
              resources:
                # Without a GPU, a `paper` data worker also marks, and takes up to 3.5 GB.
                requests: &codecs {cpu: "30", memory: 192Gi, ephemeral-storage: 200Gi}
                limits: *codecs

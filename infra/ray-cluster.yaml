# For training, evaluation, promotion and archives. Both pools scale from nothing.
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
            image: &image flowmark:0.1.0
            envFrom: &settings
              - configMapRef: {name: flowmark}
              - secretRef: {name: flowmark}
            resources:
              requests: &head {cpu: "4", memory: 16Gi}
              limits: *head
  workerGroupSpecs:
    # Eight trainers in one pod, so that they reach each other over NVLink.
    - groupName: a100
      replicas: 0
      minReplicas: 0
      maxReplicas: 1
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: *image
              envFrom: *settings
              resources:
                requests: &a100 {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                limits: *a100
    - groupName: codecs
      replicas: 0
      minReplicas: 0
      maxReplicas: 32
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: worker
              image: *image
              envFrom: *settings
              resources:
                # A `paper` data worker takes up to 3.5 GB. Files on S3 pass through the local disk.
                requests: &codecs {cpu: "30", memory: 192Gi, ephemeral-storage: 200Gi}
                limits: *codecs

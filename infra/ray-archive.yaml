# For archives and scans: no GPU, and the image without torch. Submit jobs to flowmark-archive-head-svc:8265.
# Needs the ConfigMap and Secrets of docs/operations.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: flowmark-archive
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: flowmark-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # Jobs' drivers run here, and no other work.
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
              requests: &head {cpu: "4", memory: 16Gi}
              limits: *head
  workerGroupSpecs:
    - groupName: cpu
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
              env: # Files on S3 pass through the local disk, and a process cannot see its pod's limit there.
                - name: FLOWMARK_DISK_BYTES
                  valueFrom: {resourceFieldRef: {resource: limits.ephemeral-storage}}
              resources:
                requests: &worker {cpu: "30", memory: 96Gi, ephemeral-storage: 200Gi}
                limits: *worker

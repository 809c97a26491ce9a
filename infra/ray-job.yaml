# Trains on the cluster of ray-cluster.yaml. Delete it and apply it again to resume.
# Any script in jobs/ can be the entrypoint.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: flowmark-train
spec:
  clusterSelector: {ray.io/cluster: flowmark}
  entrypoint: >-
    flowmark train s3://videos/shards --preset paper --storage s3://videos/runs
    --device cuda --workers 8
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: flowmark-cpu:0.2.0
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: flowmark-ray, key: auth_token}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}

# An autoscaling Ray cluster for egparse, with token authentication. See docs/clusters.md.
# Replace each IMAGE with an image in which egparse is installed.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: egparse
spec:
  # The version of Ray in IMAGE. KubeRay rejects token authentication without it.
  rayVersion: "2.61.0"
  # KubeRay stores a token in the Secret `egparse`, and passes it to every container that connects to Ray.
  # A token from `envFrom` would not reach the init container of the workers.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    # Only version 2 tells egparse about a GPU group that has no running node.
    version: v2
    idleTimeoutSeconds: 120
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # keeps inference off the head
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: ray
            image: IMAGE
            envFrom:
              - secretRef:
                  name: egparse-storage
            resources:
              limits: {cpu: 4, memory: 16Gi}
  # `--device auto` uses the GPU group. Delete that group to run on CPUs by default.
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: IMAGE
              envFrom:
                - secretRef:
                    name: egparse-storage
              resources:
                limits: {cpu: 8, memory: 20Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: IMAGE
              envFrom:
                - secretRef:
                    name: egparse-storage
              resources:
                limits: {cpu: 16, memory: 48Gi, nvidia.com/gpu: 1}

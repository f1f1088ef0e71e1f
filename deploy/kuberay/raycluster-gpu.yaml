# This RayCluster runs the jobs that you submit. Each worker has two GPUs: one for the target, one for the draft.
# docs/kuberay.md says how to build the image and create the secret.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: outrider-cluster-gpu
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # This keeps the engines off the head.
      object-store-memory: "1000000000"
    template:
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: ray-head
            image: outrider:0.1.0
            resources:
              limits: {cpu: 2, memory: 6Gi}
            envFrom:
              - secretRef: {name: outrider-s3, optional: true}
            env:
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: outrider, key: hf-token, optional: true}
            readinessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 10
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 10
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 60
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - name: models  # A persistentVolumeClaim here keeps the downloads between pods.
            emptyDir: {sizeLimit: 1Gi}
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams:
        object-store-memory: "4000000000"  # The object store holds the adapters.
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-worker
              image: outrider:0.1.0
              resources:
                limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 2}
              envFrom:
                - secretRef: {name: outrider-s3, optional: true}
              env:
                - {name: TRITON_CACHE_DIR, value: /models/triton}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: outrider, key: hf-token, optional: true}
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 10
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              livenessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 30
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              volumeMounts:
                - {name: models, mountPath: /models}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: models  # A persistentVolumeClaim here keeps the downloads and compiled kernels between pods.
              emptyDir: {sizeLimit: 100Gi}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 8Gi}

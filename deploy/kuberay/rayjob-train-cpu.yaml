# This RayJob trains an adapter's draft on what rayservice-cpu.yaml has recorded, and swaps it in if it is better.
# docs/kuberay.md says what the service must add, and how to build the image and create the secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: outrider-train-cpu
spec:
  entrypoint: >-
    outrider train --method draft_model
    --model HuggingFaceTB/SmolLM2-360M-Instruct --draft-model HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
    --lora s3://YOUR-BUCKET/adapters/YOUR-ADAPTER --answers s3://YOUR-BUCKET/answers --output /models/new-draft
    --install --server-url http://outrider-service-cpu-serve-svc:8000
  entrypointNumCpus: 4  # Ray gives the command one thread for each CPU that it reserves.
  backoffLimit: 0  # KubeRay would train again from the start after any failure, even a wrong option.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:  # Training from answers starts no engine, so the head is the only pod.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        object-store-memory: "100000000"
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-head
              image: outrider:0.1.0
              resources:
                limits: {cpu: 4, memory: 16Gi}
              envFrom:
                - secretRef: {name: outrider-s3, optional: true}
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: outrider, key: hf-token, optional: true}
                - name: OUTRIDER_API_KEY
                  valueFrom:
                    secretKeyRef: {name: outrider, key: api-key}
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
          volumes:
            - name: models  # This holds the downloads and the command's output.
              emptyDir: {sizeLimit: 20Gi}

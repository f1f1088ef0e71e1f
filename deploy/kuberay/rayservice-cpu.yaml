# This RayService serves the OpenAI API. Each worker has two CPUs.
# docs/kuberay.md says how to build the image and create the secret.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider-service-cpu
spec:
  rayClusterDeletionDelaySeconds: 330  # After an upgrade, the old cluster has this long to finish its streams.
  serveConfigV2: |
    applications:
      - name: outrider
        import_path: outrider.deploy.serve:build_app
        route_prefix: /
        args:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          speculative_config:
            model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cpu
          cpus_per_rank: 2  # A rank takes a whole worker, so each replica needs its own pod.
          max_model_len: 2048
          max_num_seqs: 8
          num_replicas: 1
          max_replicas: 2
          num_ingress_replicas: 2  # These route each request to an engine that holds its adapter and its prefix.
          placement_timeout_s: 900  # This allows time to start a pod, and perhaps a node.
          drain_timeout_s: 300
          # rayjob-train-cpu.yaml needs the next three. The last one stores users' prompts and answers.
          # lora_root: s3://YOUR-BUCKET/adapters
          # allow_runtime_lora_updating: true
          # record_answers: s3://YOUR-BUCKET/answers
        deployments:
          - name: Outrider
            max_surge_percent: 1  # A rollout first starts one new replica, on the spare pod.
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # This keeps the engines off the head.
        object-store-memory: "1000000000"
      template:
        metadata:
          labels: {outrider/scrape: "true"}  # podmonitor.yaml selects this pod.
        spec:
          terminationGracePeriodSeconds: 330  # This must be longer than Ray's drain time below.
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-head
              image: outrider:0.1.0
              resources:
                limits: {cpu: 2, memory: 6Gi}
              envFrom:
                - secretRef: {name: outrider-s3, optional: true}
              env:
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                  value: "320"  # Ray ends the pod's work this long after SIGTERM. It must exceed drain_timeout_s.
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: outrider.deploy.proxy.middleware  # A lost replica's requests then get 503, and not 500.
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
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: models  # A persistentVolumeClaim here keeps the downloads between pods.
              emptyDir: {sizeLimit: 1Gi}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 3  # This is max_replicas, and a spare pod for rollouts.
        rayStartParams:
          object-store-memory: "1000000000"  # The object store holds the adapters.
        template:
          spec:
            terminationGracePeriodSeconds: 330  # This must be longer than Ray's drain time below.
            securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
            containers:
              - name: ray-worker
                image: outrider:0.1.0
                resources:
                  limits: {cpu: 2, memory: 8Gi}
                envFrom:
                  - secretRef: {name: outrider-s3, optional: true}
                env:
                  - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                    value: "320"  # Ray ends the pod's work this long after SIGTERM. It must exceed drain_timeout_s.
                  - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                    value: outrider.deploy.proxy.middleware  # A lost replica's requests then get 503, and not 500.
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: outrider, key: hf-token, optional: true}
                  - name: OUTRIDER_API_KEY
                    valueFrom:
                      secretKeyRef: {name: outrider, key: api-key}
                # A worker receives requests only while its Serve proxy is up and not draining.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  initialDelaySeconds: 10
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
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
                emptyDir: {sizeLimit: 20Gi}
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 2Gi}

# Lets an InferenceService ask for `runtime: cuboid`. Cuboid speaks gRPC only.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: cuboid
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [grpc-v2]
  containers:
    - name: kserve-container
      image: cuboid:0.1.0
      env:
        - {name: CUBOID_MODEL_DIR, value: /mnt/models}
        - {name: CUBOID_METRICS_LISTEN, value: "0.0.0.0:8002"}
        - {name: CUBOID_LOG_FORMAT, value: json}
      ports:
        - {name: h2c, containerPort: 8001, protocol: TCP}
      readinessProbe:
        grpc: {port: 8001}
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault

# Lets an InferenceService ask for `runtime: cuboid` with `protocolVersion: grpc-v2`, or for
# `runtime: cuboid-http` with `v2`. They are two because Knative routes to one port only.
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
---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: cuboid-http
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: cuboid:0.1.0
      env:
        - {name: CUBOID_MODEL_DIR, value: /mnt/models}
        - {name: CUBOID_HTTP_LISTEN, value: "0.0.0.0:8080"}
        - {name: CUBOID_METRICS_LISTEN, value: "0.0.0.0:8002"}
        - {name: CUBOID_LOG_FORMAT, value: json}
      ports:
        - {name: http1, containerPort: 8080, protocol: TCP}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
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

apiVersion: apps/v1
kind: Deployment
metadata:
  name: cuboid
spec:
  # The autoscaler sets the number of replicas.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # 5 s of preStop, 25 s for accepted work, and 10 s to spare.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # The server reads its flags from CUBOID_* variables, and service links have such names.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: cuboid
      containers:
        - name: server
          image: cuboid
          env:
            - {name: CUBOID_METRICS_LISTEN, value: "0.0.0.0:8002"}
            - {name: CUBOID_LOG_FORMAT, value: json}
            - {name: CUBOID_GRACE_PERIOD, value: "25"}
            # Clients look for new pods when a connection ends.
            - {name: CUBOID_MAX_CONNECTION_AGE, value: "60"}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The server takes its threads and its memory limit from these.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:
            grpc: {port: 8001}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 8001}
            periodSeconds: 5
            timeoutSeconds: 3
          # Unlike readiness, this stays healthy while the server drains.
          livenessProbe:
            grpc: {port: 8001, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Lets the pod's address leave DNS before the server starts refusing work.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        # Empty, which serves the built-in operators. docs/deploy.md shows how to add models.
        - name: models
          emptyDir: {}

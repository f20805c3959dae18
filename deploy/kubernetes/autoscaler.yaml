# An idle server uses no CPU, so its CPU use measures its load.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: cuboid
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: cuboid}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}

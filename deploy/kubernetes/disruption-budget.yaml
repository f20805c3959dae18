apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cuboid
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cuboid

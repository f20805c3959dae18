# Headless: DNS gives every ready pod's address, and clients take turns among them. A cluster IP
# would send all of a client's calls to one pod, since they share a connection.
apiVersion: v1
kind: Service
metadata:
  name: cuboid
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 8002, targetPort: metrics}

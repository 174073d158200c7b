apiVersion: v1
kind: Pod
metadata: { name: prometheus }
spec:
  nodeName: node1
  containers:
    - name: prometheus
      image: kvmesh-kubernetes-base
      imagePullPolicy: Never
      command: [/test/prometheus, --config.file=/test/prometheus.yaml, --storage.tsdb.path=/tmp/data]
      volumeMounts: [{ name: test, mountPath: /test }]
  volumes: [{ name: test, hostPath: { path: /test } }]

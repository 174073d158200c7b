# Makes the chart's vLLM example run load.rs. Its user, variables and mounts stay as they are.
spec:
  template:
    spec:
      nodeName: node1
      containers:
        - name: vllm
          imagePullPolicy: Never
          command: [sh, -c, "/test/kubernetes-load /tmp/stop || echo failed; sleep infinity"]
          args: null
          readinessProbe: null
          resources: null
          volumeMounts: [{ name: test, mountPath: /test }]
      volumes: [{ name: test, hostPath: { path: /test } }]

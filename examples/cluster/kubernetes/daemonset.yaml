# Puts the plugin on each GPU node, and runs a monitor there. See docs/guides/cluster.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nccl-prof
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nccl-prof
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nccl-prof
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9425"
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: install-plugin
          image: registry.example.com/nccl-prof:1
          # Jobs of any user must be able to make their folders among the traces.
          command: [sh, -c, "nccl-prof install-plugin /opt/nccl-prof/lib && chmod 1777 /var/lib/nccl-prof"]
          volumeMounts:
            - {name: plugin, mountPath: /opt/nccl-prof/lib}
            - {name: traces, mountPath: /var/lib/nccl-prof}
      containers:
        - name: monitor
          image: registry.example.com/nccl-prof:1
          command: [nccl-prof, monitor, /var/lib/nccl-prof, --listen, "0.0.0.0:9425", --keep, 7d]
          ports:
            - {name: metrics, containerPort: 9425}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          # It runs as root, because it reads and deletes every user's traces.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [DAC_OVERRIDE, FOWNER]
          volumeMounts:
            - {name: traces, mountPath: /var/lib/nccl-prof}
      volumes:
        - name: plugin
          hostPath: {path: /opt/nccl-prof/lib, type: DirectoryOrCreate}
        - name: traces
          hostPath: {path: /var/lib/nccl-prof, type: DirectoryOrCreate}

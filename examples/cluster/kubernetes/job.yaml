# A job that uses the plugin which daemonset.yaml has put on its node. See docs/guides/cluster.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      # Without this, traces and alerts name the pod, and not its node.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: train
          image: registry.example.com/your-training-image:1
          command: [torchrun, --nproc-per-node, "8", train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: JOB_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['job-name']"}}
            - name: NCCL_PROFILER_PLUGIN
              value: /opt/nccl-prof/lib/libnccl-profiler-prof.so
            - name: NCCL_PROF_DIR
              value: /var/lib/nccl-prof/$(POD_NAMESPACE)-$(JOB_NAME)
          volumeMounts:
            - {name: plugin, mountPath: /opt/nccl-prof/lib, readOnly: true}
            - {name: traces, mountPath: /var/lib/nccl-prof}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: plugin
          hostPath: {path: /opt/nccl-prof/lib, type: DirectoryOrCreate}
        - name: traces
          hostPath: {path: /var/lib/nccl-prof, type: DirectoryOrCreate}
        # In the default 64 MiB, the plugin turns kernel channels off on NCCL 2.26 to 2.30.
        - name: shared-memory
          emptyDir: {medium: Memory}

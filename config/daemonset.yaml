# One phcsyncd a node. reader-pod.yaml shows how a pod reads its clocks.
# Build the image from the Dockerfile, and name it below.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: phcsyncd
  labels:
    app.kubernetes.io/name: phcsyncd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: phcsyncd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: phcsyncd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "19588"
    spec:
      hostNetwork: true  # to see the node's netdevs and RDMA devices
      automountServiceAccountToken: false
      tolerations:  # the usual taints of GPU nodes, with any effect; add your own
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: amd.com/gpu, operator: Exists}
        - {key: gpu.intel.com/i915, operator: Exists}
        - {key: gpu.intel.com/xe, operator: Exists}
        - {key: habana.ai/gaudi, operator: Exists}
        - {key: aws.amazon.com/neuron, operator: Exists}
        - {key: gpu, operator: Exists}
        - {key: sku, operator: Equal, value: gpu}
        - {key: dedicated, operator: Equal, value: gpu}
      securityContext:
        runAsUser: 19588
        runAsGroup: 19588  # it needs an ACL on the node's /dev/ptp*: see docs/containers.md
      initContainers:
        - name: own-directories  # Kubernetes makes a hostPath for root
          image: phcsyncd:1.1.0
          command: [chown, "19588:19588", /run/phcsyncd, /var/lib/phcsyncd]
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: runtime, mountPath: /run/phcsyncd}
            - {name: state, mountPath: /var/lib/phcsyncd}
      containers:
        - name: phcsyncd
          image: phcsyncd:1.1.0
          # The liveness probe and Prometheus use the pod's address. The brackets suit either family.
          args: [run, --metrics, "[$(POD_IP)]:19588"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: PHCSYNCD_HOST  # the history's name for this host, which a pod's own is not
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: PHCSYNCD_ALLOW_NO_NIC  # "true" lets a node with no NIC clock be Ready
              value: "false"
          securityContext:
            privileged: true  # the only way to open host devices without a device plugin
            runAsNonRoot: true
            readOnlyRootFilesystem: true
          ports:
            - {name: metrics, containerPort: 19588}
          readinessProbe:
            exec:
              command: [phcsyncd, wait, --timeout, "2"]  # for every NIC clock to be tracking
            periodSeconds: 10
            timeoutSeconds: 20
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            # No CPU limit: a throttled sampler would miss its bursts.
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: runtime, mountPath: /run/phcsyncd}
            - {name: state, mountPath: /var/lib/phcsyncd}
            - {name: dev, mountPath: /dev}
      volumes:
        - name: runtime
          hostPath: {path: /run/phcsyncd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/phcsyncd, type: DirectoryOrCreate}
        - name: dev
          hostPath: {path: /dev, type: Directory}

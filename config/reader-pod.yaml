# A pod that converts its node's stamps. It needs no privilege and no device: only the daemon's
# directory. Mount the directory, never a file in it, and the pod outlasts the daemon's restarts.
apiVersion: v1
kind: Pod
metadata:
  name: phcsyncd-reader
spec:
  automountServiceAccountToken: false
  tolerations:  # so that it may run on GPU nodes; daemonset.yaml has more of their taints
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: amd.com/gpu, operator: Exists}
  containers:
    - name: reader
      image: phcsyncd:1.1.0  # yours needs only the wheel, phcsync.h or libphcsync
      env:
        - {name: CLOCK, value: mlx5_0}
      command:
        - /opt/phcsyncd/bin/python
        - -uc
        - |
          import os, time
          import phcsyncd

          name = os.environ["CLOCK"]
          with phcsyncd.open(name, wait=True) as clock:
              while True:
                  try:
                      with phcsyncd.connect() as client:
                          stamp = client.now(name).stamp  # yours would come from a completion
                      if stamp:  # 0 is no reading: the daemon can't read the NIC just now
                          t = clock.convert(stamp)
                          print(stamp, t.time_ns, t.bound_ns, t.status.name)
                  except phcsyncd.Error as error:
                      print("no time:", error)
                  time.sleep(1)
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: clocks, mountPath: /run/phcsyncd, readOnly: true}
  volumes:
    - name: clocks
      hostPath: {path: /run/phcsyncd, type: Directory}

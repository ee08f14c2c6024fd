# A pod with ptagent beside its application. See docs/sidecar.md.
apiVersion: v1
kind: Pod
metadata:
  name: my-app
  labels:
    app.kubernetes.io/name: my-app
spec:
  # Lets ptagent see the other containers' processes, and no others.
  shareProcessNamespace: true
  containers:
    - name: app
      image: localhost/my-app:latest
      imagePullPolicy: IfNotPresent
    # It has no readiness probe, which could take the application out of its Service, and no CPU limit, which would delay
    # freezes.
    - name: ptagent
      image: localhost/ptagent:latest
      imagePullPolicy: IfNotPresent
      args: ["--trigger", "func:latency>5ms"]
      env:
        - { name: PTAGENT_COUNT, value: "0" }
        - { name: PTAGENT_WAIT, value: "true" }
        - { name: PTAGENT_JSON, value: "true" }
        - { name: PTAGENT_OUTPUT, value: /snapshots }
        - { name: PTAGENT_MAX_DISK, value: 500MiB }
        - { name: PTAGENT_LISTEN, value: "0.0.0.0:9464" }
        - { name: PTAGENT_CONTAINER, value: app }
        - { name: PTAGENT_POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
        - { name: PTAGENT_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
        - { name: PTAGENT_NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
      livenessProbe:
        httpGet: { path: /healthz, port: 9464 }
        periodSeconds: 30
        timeoutSeconds: 10
      resources:
        requests: { cpu: 50m, memory: 128Mi }
        limits: { memory: 1Gi }
      securityContext:
        # Kubernetes gives capabilities to no other user.
        runAsUser: 0
        runAsNonRoot: false
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: { type: RuntimeDefault }
        capabilities:
          drop: [ALL]
          # The least that works. Add IPC_LOCK for Intel PT, and SYS_NICE for prompt freezes on a busy node.
          add: [BPF, PERFMON, SYS_PTRACE]
      volumeMounts:
        - { name: snapshots, mountPath: /snapshots }
  volumes:
    # With no sizeLimit, since passing that evicts the whole pod.
    - { name: snapshots, emptyDir: {} }

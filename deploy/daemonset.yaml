# One ptagent on each node, for every process there that has the trigger's site. See docs/sidecar.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ptagent
  labels:
    app.kubernetes.io/name: ptagent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ptagent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ptagent
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      containers:
        - name: ptagent
          image: localhost/ptagent:latest
          imagePullPolicy: IfNotPresent
          args: ["--all", "--trigger", "func:latency>5ms"]
          env:
            - { name: PTAGENT_COUNT, value: "0" }
            - { name: PTAGENT_WAIT, value: "true" }
            - { name: PTAGENT_JSON, value: "true" }
            - { name: PTAGENT_OUTPUT, value: /snapshots }
            - { name: PTAGENT_MAX_DISK, value: 2GiB }
            - { name: PTAGENT_LISTEN, value: "0.0.0.0:9464" }
            - { name: PTAGENT_NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          ports:
            - { name: ptagent, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: ptagent }
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            # Kubernetes gives capabilities to no other user.
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            # The default profile lets a container read only processes that have the same one.
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              # The first three are needed. `ptagent doctor` says what each of the others is for.
              add: [BPF, PERFMON, SYS_PTRACE, SYS_NICE, IPC_LOCK, DAC_READ_SEARCH]
          volumeMounts:
            - { name: snapshots, mountPath: /snapshots }
      volumes:
        - name: snapshots
          hostPath: { path: /var/lib/ptagent, type: DirectoryOrCreate }

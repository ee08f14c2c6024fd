# ptagent beside one service. See docs/sidecar.md.
services:
  app:
    image: localhost/my-app:latest
    restart: unless-stopped

  ptagent:
    image: localhost/ptagent:latest
    command: ["--trigger", "func:latency>5ms"]
    environment:
      PTAGENT_COUNT: "0"
      PTAGENT_WAIT: "true"
      PTAGENT_JSON: "true"
      PTAGENT_OUTPUT: /snapshots
      PTAGENT_MAX_DISK: 500MiB
      PTAGENT_LISTEN: 0.0.0.0:9464
      PTAGENT_CONTAINER: app
    # The namespace ends with the application, and so does ptagent, which is then started again in the new one.
    pid: service:app
    restart: unless-stopped
    depends_on:
      app: { condition: service_started, restart: true }
    read_only: true
    security_opt: ["no-new-privileges:true"]
    cap_drop: [ALL]
    # The least that works. Add IPC_LOCK for Intel PT, and SYS_NICE for prompt freezes on a busy machine.
    cap_add: [BPF, PERFMON, SYS_PTRACE]
    volumes: ["snapshots:/snapshots"]

volumes:
  snapshots: {}

# keyway as a native sidecar of the service `orders`, for Kubernetes 1.29 or later. See docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-keyway
data:
  rules.toml: |
    [listen]
    admin_token = "${KEYWAY_ADMIN_TOKEN}"

    [limits]
    max_buffered_bytes = 67_108_864
    max_connections = 256
    # A native sidecar gets SIGTERM only once the service has exited, so there is nobody left to serve.
    drain_delay = "0s"
    drain_timeout = "25s"

    [upstreams.main]
    urls = ["amqp://rabbitmq:5672/%2F"]
    user = "keyway"
    # A file, so that a new password is taken without a restart.
    password = "${file:/etc/keyway-secrets/broker-password}"

    [tenants.orders]
    # A variable, as in the service: from a file, a new secret would lock out the service, which still has the old one.
    secret = "${TENANT_SECRET}"
    # `keyway suggest` writes grants from the traffic, to replace this.
    unrestricted = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: orders
  template:
    metadata:
      labels:
        app.kubernetes.io/name: orders
        keyway: sidecar
    spec:
      # The two share it: 30 s for the service, then drain_delay and drain_timeout, and 5 s to spare.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: keyway
          image: registry.example.com/keyway:0.1.0
          # This makes it a sidecar: it starts before the service and stops after it.
          restartPolicy: Always
          args: [run, --config, /etc/keyway/rules.toml]
          env:
            # Only this pod may publish.
            - { name: KEYWAY_AMQP, value: "127.0.0.1:5673" }
            - { name: KEYWAY_HTTP, value: "127.0.0.1:8673" }
            # The kubelet and Prometheus come from outside. With IPv6, use "[::]:9673".
            - { name: KEYWAY_ADMIN, value: "0.0.0.0:9673" }
            # Without a CPU limit, the default is one for each of the node's cores.
            - { name: KEYWAY_THREADS, value: "1" }
            - { name: KEYWAY_LOG_FORMAT, value: json }
            - name: KEYWAY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: orders-keyway, key: admin-token }
            - name: TENANT_SECRET
              valueFrom:
                secretKeyRef: { name: orders-keyway, key: tenant-secret }
          ports:
            - { name: keyway-admin, containerPort: 9673 }
          # The service starts once this has passed, so its first connection finds keyway listening.
          startupProbe:
            httpGet: { path: /healthz, port: 9673 }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: 9673 }
            periodSeconds: 10
            timeoutSeconds: 3
          # There is no readinessProbe. A sidecar's counts for the whole pod, and all replicas share the broker, so its
          # outage would take them all out of rotation, even for requests that publish nothing. KeywayUpstreamDown
          # alerts instead. Add one on /readyz if the service is better off with no traffic than with no broker.
          resources:
            # 50m carries about 2,500 lone messages a second, or 100,000 in batches.
            requests: { cpu: 50m, memory: 32Mi }
            # The formula of docs/performance.md: 24 MiB, 8 MiB for rules of up to 2,500 bindings, 1.5 times
            # max_buffered_bytes, and 64 KiB for each of max_connections on both listeners.
            # No CPU limit: throttling would delay the service's confirms.
            limits: { memory: 160Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          # Whole folders: a file that is mounted with subPath is never updated.
          volumeMounts:
            - { name: keyway-rules, mountPath: /etc/keyway, readOnly: true }
            - { name: keyway-secrets, mountPath: /etc/keyway-secrets, readOnly: true }
      containers:
        - name: orders
          image: registry.example.com/orders:1.0.0
          env:
            - name: TENANT_SECRET
              valueFrom:
                secretKeyRef: { name: orders-keyway, key: tenant-secret }
            - { name: AMQP_URL, value: "amqp://orders:$(TENANT_SECRET)@127.0.0.1:5673/%2F" }
      volumes:
        - name: keyway-rules
          configMap: { name: orders-keyway }
        - name: keyway-secrets
          secret: { secretName: orders-keyway }

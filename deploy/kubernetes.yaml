# Two replicas behind a service. docs/install.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adjudge
spec:
  replicas: 2
  selector:
    matchLabels: {app: adjudge}
  template:
    metadata:
      labels: {app: adjudge}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60  # more than the preStop sleep and --drain-timeout together
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: adjudge
          image: registry.example.com/adjudge
          args: [--variant, english, --no-access-log]
          env:
            - name: ADJUDGE_API_KEY
              valueFrom:
                secretKeyRef: {name: adjudge, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {cpu: "4", memory: 3Gi}  # the CPU limit sets the number of threads
          startupProbe:  # 15 minutes, for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:  # also fails once a GPU is lost
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # SIGTERM closes the port, so the service must stop sending first
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: adjudge
spec:
  selector: {app: adjudge}
  ports:
    - {port: 80, targetPort: http}

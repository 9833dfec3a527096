apiVersion: v1
kind: Service
metadata:
  name: enginebox
spec:
  selector: {app.kubernetes.io/name: enginebox}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginebox
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app.kubernetes.io/name: enginebox}
  template:
    metadata:
      labels: {app.kubernetes.io/name: enginebox}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before SIGTERM, the default drain-timeout of 60 seconds, and time for the last replies.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: enginebox
          image: enginebox
          args: [serve, --config, /etc/enginebox/enginebox.yaml]
          env:
            - name: ENGINEBOX_API_KEY
              valueFrom:
                secretKeyRef: {name: enginebox, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: enginebox, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The first start downloads and exports the model.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # Lets the Service drop this pod before it starts to refuse requests.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          # The server takes its number of threads from the CPU limit.
          resources:
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/enginebox, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: enginebox}
        # With a persistent volume claim here, a new pod skips the download and the export.
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}

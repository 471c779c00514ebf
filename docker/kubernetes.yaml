# Two servers over one bucket. Set the image and the warehouse, and make the two secrets first:
#   kubectl create secret generic hudi-flight-users --from-file=users.toml
#   kubectl create secret tls hudi-flight-tls --cert=server.crt --key=server.key
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hudi-flight # grant it the bucket through your cloud's workload identity
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hudi-flight
spec:
  replicas: 2
  selector:
    matchLabels: {app: hudi-flight}
  template:
    metadata:
      labels: {app: hudi-flight}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8817"
    spec:
      serviceAccountName: hudi-flight
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: hudi-flight:0.1.0
          args: [serve, "s3://BUCKET/warehouse"]
          env:
            - {name: HUDI_FLIGHT_MEMORY_LIMIT, value: 2GiB}
            - {name: HUDI_FLIGHT_HTTP_PORT, value: "8818"} # the Iceberg catalog
            - {name: HUDI_FLIGHT_TOKEN_FILE, value: /etc/hudi-flight/users/users.toml}
            - {name: HUDI_FLIGHT_TLS_CERT, value: /etc/hudi-flight/tls/tls.crt}
            - {name: HUDI_FLIGHT_TLS_KEY, value: /etc/hudi-flight/tls/tls.key}
          ports:
            - {name: flight, containerPort: 8815}
            - {name: health, containerPort: 8816}
            - {name: metrics, containerPort: 8817}
            - {name: https, containerPort: 8818}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            grpc: {port: 8816}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # until the Service has stopped sending connections here
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: users, mountPath: /etc/hudi-flight/users, readOnly: true}
            - {name: tls, mountPath: /etc/hudi-flight/tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: users
          secret: {secretName: hudi-flight-users, defaultMode: 0440}
        - name: tls
          secret: {secretName: hudi-flight-tls, defaultMode: 0440}
        - name: scratch
          emptyDir: {}
        - name: cache # room for --cache-size, which is 10GiB
          emptyDir: {sizeLimit: 11Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: hudi-flight
spec:
  selector: {app: hudi-flight}
  ports:
    - {name: flight, port: 8815, targetPort: flight}
    - {name: https, port: 8818, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hudi-flight
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: hudi-flight}

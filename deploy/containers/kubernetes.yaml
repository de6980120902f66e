# A group of three. docs/guides/containers.md says how to make its Secret and its ConfigMap.
apiVersion: v1
kind: Service
metadata:
  name: keelmq
spec:
  clusterIP: None
  # The members must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: {app: keelmq}
  ports:
    - {name: clients, port: 1414}
    - {name: http, port: 9443}
    - {name: members, port: 9414}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keelmq
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: keelmq}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: keelmq
spec:
  serviceName: keelmq
  # A group cannot be resized.
  replicas: 3
  # A new group forms only when all its members run.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: keelmq}
  template:
    metadata:
      labels: {app: keelmq}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1414, fsGroupChangePolicy: OnRootMismatch}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: keelmq}
      containers:
        - name: keelmq
          # Replace this with the name under which you pushed the image.
          image: keelmq:0.2.0
          env:
            - name: KEELMQ_MEMBERS
              value: keelmq-0=keelmq-0.keelmq:9414,keelmq-1=keelmq-1.keelmq:9414,keelmq-2=keelmq-2.keelmq:9414
            - {name: KEELMQ_GROUP_KEY, value: /etc/keelmq/secrets/group-key}
            - {name: KEELMQ_ADMIN_PASSWORD_FILE, value: /etc/keelmq/secrets/admin-password}
          ports:
            - {name: clients, containerPort: 1414}
            - {name: http, containerPort: 9443}
            - {name: members, containerPort: 9414}
          # A start reads the log, which takes about a second for each million messages.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/keelmq}
            - {name: mqsc, mountPath: /etc/keelmq/mqsc, readOnly: true}
            - {name: secrets, mountPath: /etc/keelmq/secrets, readOnly: true}
      volumes:
        - name: mqsc
          configMap: {name: keelmq-mqsc}
        - name: secrets
          secret: {secretName: keelmq}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}

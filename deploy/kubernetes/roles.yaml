apiVersion: apps/v1
kind: Deployment
metadata:
  name: swingstream-ingest
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: ingest}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: ingest}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set SWINGSTREAM_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: ingest
          image: swingstream
          args: [ingest]
          envFrom:
            - configMapRef: {name: swingstream}
            - secretRef: {name: swingstream}
          ports:
            - {name: http, containerPort: 9100}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "500m", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: swingstream-refresh
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: refresh}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: refresh}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set SWINGSTREAM_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: refresh
          image: swingstream
          args: [refresh]
          envFrom:
            - configMapRef: {name: swingstream}
            - secretRef: {name: swingstream}
          ports:
            - {name: http, containerPort: 9100}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: swingstream-score
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: score}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: score}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set SWINGSTREAM_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: score
          image: swingstream
          args: [score]
          envFrom:
            - configMapRef: {name: swingstream}
            - secretRef: {name: swingstream}
          ports:
            - {name: http, containerPort: 9100}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: swingstream-data}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: swingstream-serve
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: serve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: serve}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set SWINGSTREAM_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: serve
          image: swingstream
          args: [serve]
          envFrom:
            - configMapRef: {name: swingstream}
            - secretRef: {name: swingstream}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: swingstream-data}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: swingstream-train
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: train}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: train}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set SWINGSTREAM_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      containers:
        - name: train
          image: swingstream
          args: [train, --every, 1h]
          envFrom:
            - configMapRef: {name: swingstream}
            - secretRef: {name: swingstream}
          ports:
            - {name: http, containerPort: 9100}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {memory: 16Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: swingstream-data}}
---
# Scale this up and `score` down to rank on GPUs. Both are in one consumer group.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: swingstream-score-gpu
spec:
  replicas: 0
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: score-gpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: score-gpu}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set SWINGSTREAM_PORT
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: score-gpu
          image: swingstream-cuda
          args: [score, --device, cuda]
          envFrom:
            - configMapRef: {name: swingstream}
            - secretRef: {name: swingstream}
          ports:
            - {name: http, containerPort: 9100}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /livez, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: swingstream-data}}
---
apiVersion: v1
kind: Service
metadata:
  name: swingstream
spec:
  selector: {app.kubernetes.io/name: swingstream, app.kubernetes.io/component: serve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: swingstream-metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a role that is unwell is the one to watch
  selector: {app.kubernetes.io/name: swingstream}
  ports:
    - {name: http, port: 9100, targetPort: http}

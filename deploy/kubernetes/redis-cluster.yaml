# A Redis Cluster of three primaries with replicas. Add its password to the secret, and name it there:
#   REDIS_PASSWORD=PASSWORD
#   SWINGSTREAM_REDIS=redis+cluster://:PASSWORD@swingstream-redis:6379
apiVersion: v1
kind: Service
metadata:
  name: swingstream-redis
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: swingstream-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: swingstream-redis
spec:
  serviceName: swingstream-redis
  replicas: 6
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: swingstream-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: swingstream-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: swingstream-redis}
      containers:
        - name: redis
          image: redis:8
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: REDISCLI_AUTH, valueFrom: {secretKeyRef: {name: swingstream, key: REDIS_PASSWORD}}}
          command:
            - sh
            - -c
            # Pods come back with other addresses, so each meets the others again.
            - |
              (sleep 15
               for peer in $(getent ahostsv4 swingstream-redis | cut -d' ' -f1 | sort -u); do
                 grep -q ' connected [0-9]' /data/nodes.conf && redis-cli cluster meet "$peer" 6379
               done) &
              printf 'requirepass "%s"\nmasterauth "%s"\n' "$REDISCLI_AUTH" "$REDISCLI_AUTH" > /tmp/redis.conf
              exec redis-server /tmp/redis.conf --dir /data --save 900 1 --maxmemory 3gb \
                --cluster-enabled yes --cluster-node-timeout 5000 --cluster-announce-ip "$POD_IP"
          readinessProbe: {exec: {command: [sh, -c, redis-cli ping | grep PONG]}}
          resources:
            requests: {cpu: "500m", memory: 4Gi}
            limits: {memory: 6Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: swingstream-redis-join
spec:
  ttlSecondsAfterFinished: 600
  backoffLimit: 20
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999}
      containers:
        - name: join
          image: redis:8
          env:
            - {name: REDISCLI_AUTH, valueFrom: {secretKeyRef: {name: swingstream, key: REDIS_PASSWORD}}}
          command:
            - sh
            - -c
            - |
              redis-cli -h swingstream-redis cluster info | grep -q cluster_slots_assigned:16384 ||
                redis-cli --cluster create $(seq -f swingstream-redis-%g.swingstream-redis:6379 0 5) \
                  --cluster-replicas 1 --cluster-yes
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}

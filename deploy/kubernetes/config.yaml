# Kafka is yours, and so is Redis unless you use redis-cluster.yaml. Secrets are created apart from these files:
#   kubectl create secret generic swingstream \
#     --from-literal SWINGSTREAM_API_KEY=... \
#     --from-literal SWINGSTREAM_REDIS=rediss://:PASSWORD@HOST:6379 \
#     --from-literal SWINGSTREAM_KAFKA_PASSWORD=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: swingstream
data:
  SWINGSTREAM_KAFKA: kafka:9093
  SWINGSTREAM_KAFKA_PROTOCOL: SASL_SSL
  SWINGSTREAM_KAFKA_MECHANISM: SCRAM-SHA-512
  SWINGSTREAM_KAFKA_USERNAME: swingstream
  SWINGSTREAM_PARTITIONS: "12"
---
# The history and the models. The storage class must allow many writers and file locks, as NFSv4 does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: swingstream-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
---
# fsGroup doesn't reach a ReadWriteMany volume, so this gives it to the roles' user. They restart until it has.
# Where the storage squashes root, set the owner there instead.
apiVersion: batch/v1
kind: Job
metadata:
  name: swingstream-own-data
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      containers:
        - name: chown
          image: swingstream
          command: [chown, "10001:10001", /data]
          securityContext: {runAsUser: 0, allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [CHOWN]}}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: swingstream-data}}

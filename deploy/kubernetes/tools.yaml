# Where people run `milena tail`, `translate`, `calls` and `dead-letters`, which the workers' own user may not:
#   kubectl -n kafka exec -it deploy/milena-tools -- bash
# Whoever may enter this pod can read every prompt and answer.
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  name: milena-tools
  labels: {strimzi.io/cluster: kafka}
spec:
  authentication: {type: scram-sha-512}
  authorization:
    type: simple
    acls:
      - {resource: {type: topic, name: milena., patternType: prefix}, operations: [Read]}
      # The rest is for `dead-letters replay`, `calls retry` and `calls cancel`.
      - {resource: {type: topic, name: milena.requests, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.requests.interactive, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.responses, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.dead-letters, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.gateway.default.requests, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.retried-calls, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.cancellations, patternType: literal}, operations: [Write]}
      - {resource: {type: topic, name: milena.handovers, patternType: literal}, operations: [Write]}
      - {resource: {type: transactionalId, name: milena-replay, patternType: literal}, operations: [Write]}
      - {resource: {type: transactionalId, name: milena-retry, patternType: literal}, operations: [Write]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: milena-tools
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: milena-tools}
  template:
    metadata:
      labels: {app.kubernetes.io/name: milena-tools}
    spec:
      terminationGracePeriodSeconds: 1 # as process 1, sleep ignores SIGTERM
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tools
          image: milena
          command: [sleep, infinity]
          envFrom: [{configMapRef: {name: milena-connection}}]
          env: [{name: MILENA_KAFKA_SASL_USERNAME, value: milena-tools}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/milena/config, readOnly: true}
            - {name: ca, mountPath: /etc/milena/ca, readOnly: true}
            - {name: user, mountPath: /etc/milena/user, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: milena}}
        - {name: ca, secret: {secretName: kafka-cluster-ca-cert}}
        - {name: user, secret: {secretName: milena-tools}}
        - {name: tmp, emptyDir: {}}

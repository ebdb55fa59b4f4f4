apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: milena
spec:
  scaleTargetRef: {name: milena}
  minReplicaCount: 2 # never zero: only a running worker can time a silent stream out
  maxReplicaCount: 12 # the number of partitions; further workers would idle
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Every change is a rebalance that moves open streams, so shrink slowly.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  # One trigger an input topic. A threshold is the lag that one worker should carry.
  triggers:
    - type: kafka
      authenticationRef: {name: milena}
      metadata:
        topic: milena.requests
        lagThreshold: "1000"
        bootstrapServers: kafka-kafka-bootstrap.kafka.svc:9093
        consumerGroup: milena
        offsetResetPolicy: earliest
        sasl: scram_sha512
        tls: enable
    - type: kafka
      authenticationRef: {name: milena}
      metadata:
        topic: milena.requests.interactive
        lagThreshold: "100"
        bootstrapServers: kafka-kafka-bootstrap.kafka.svc:9093
        consumerGroup: milena
        offsetResetPolicy: earliest
        sasl: scram_sha512
        tls: enable
    - type: kafka
      authenticationRef: {name: milena}
      metadata:
        topic: milena.gateway.default.requests
        lagThreshold: "100"
        bootstrapServers: kafka-kafka-bootstrap.kafka.svc:9093
        consumerGroup: milena
        offsetResetPolicy: earliest
        sasl: scram_sha512
        tls: enable
    - type: kafka
      authenticationRef: {name: milena}
      metadata:
        topic: milena.responses
        lagThreshold: "10000"
        bootstrapServers: kafka-kafka-bootstrap.kafka.svc:9093
        consumerGroup: milena
        offsetResetPolicy: earliest
        sasl: scram_sha512
        tls: enable
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: milena
spec:
  env:
    - {parameter: username, name: MILENA_KAFKA_SASL_USERNAME, containerName: worker}
  secretTargetRef:
    - {parameter: password, name: milena, key: password}
    - {parameter: ca, name: kafka-cluster-ca-cert, key: ca.crt}

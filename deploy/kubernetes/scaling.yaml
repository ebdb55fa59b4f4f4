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
---
# By CPU, and not by lag. A backlog waits for its provider's limits, which more executors would only share.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: milena-executor
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: milena-executor}
  minReplicas: 2
  maxReplicas: 12 # the number of partitions
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 600m} # of the one core that it can use
  behavior:
    # A pod that is removed stays until its calls have finished, so shrink slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
---
# By CPU, which follows the chunks that a gateway relays.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: milena-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: milena-gateway}
  minReplicas: 2
  maxReplicas: 12 # the number of partitions
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 600m} # of the one core that it can use
  behavior:
    # A pod that is removed stays until its calls have finished, so shrink slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

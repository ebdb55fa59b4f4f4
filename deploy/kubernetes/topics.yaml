apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.requests.interactive
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.requests.interactive
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.gateway.default.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.gateway.default.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.anthropic.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.anthropic.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.anthropic.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.anthropic.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.bedrock.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.bedrock.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.bedrock.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.bedrock.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.gemini.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.gemini.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.gemini.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.gemini.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.gemini-interactions.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.gemini-interactions.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.gemini-interactions.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.gemini-interactions.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.ir.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.ir.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.ir.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.ir.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.openai-chat.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.openai-chat.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.openai-chat.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.openai-chat.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.openai-responses.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.openai-responses.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.openai-responses.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.openai-responses.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.claude.requests
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.claude.requests
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.gateway.default.responses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.gateway.default.responses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.losses
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.losses
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.dead-letters
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.dead-letters
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    retention.ms: '2592000000'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.calls
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.calls
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    retention.ms: '8640000000'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.changelog
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.changelog
  partitions: 12
  replicas: 3
  config:
    max.message.bytes: '34603008'
    cleanup.policy: compact
    segment.bytes: '16777216'
    segment.ms: '600000'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.cancellations
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.cancellations
  partitions: 1
  replicas: 3
  config:
    retention.ms: '86400000'
    segment.ms: '86400000'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.handovers
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.handovers
  partitions: 1
  replicas: 3
  config:
    cleanup.policy: compact,delete
    retention.ms: '7776000000'
    segment.ms: '86400000'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.quotas
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.quotas
  partitions: 1
  replicas: 3
  config:
    cleanup.policy: compact,delete
    retention.ms: '3024000000'
    segment.ms: '86400000'
    segment.bytes: '4194304'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: milena.retried-calls
  labels:
    strimzi.io/cluster: kafka
spec:
  topicName: milena.retried-calls
  partitions: 1
  replicas: 3
  config:
    retention.ms: '8640000000'
    min.insync.replicas: '2'
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  name: milena
  labels:
    strimzi.io/cluster: kafka
spec:
  authentication:
    type: scram-sha-512
  authorization:
    type: simple
    acls:
    - resource:
        type: topic
        name: milena.requests
        patternType: literal
      operations:
      - Read
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.responses
        patternType: literal
      operations:
      - Read
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.requests.interactive
        patternType: literal
      operations:
      - Read
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.gateway.default.requests
        patternType: literal
      operations:
      - Read
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.anthropic.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.anthropic.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.bedrock.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.bedrock.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.gemini.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.gemini.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.gemini-interactions.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.gemini-interactions.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.ir.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.ir.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.openai-chat.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.openai-chat.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.openai-responses.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.openai-responses.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.claude.requests
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.gateway.default.responses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.losses
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.dead-letters
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.calls
        patternType: literal
      operations:
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.changelog
        patternType: literal
      operations:
      - Read
      - Write
      - DescribeConfigs
    - resource:
        type: topic
        name: milena.cancellations
        patternType: literal
      operations:
      - Write
    - resource:
        type: group
        name: milena
        patternType: literal
      operations:
      - Read
    - resource:
        type: transactionalId
        name: milena-
        patternType: prefix
      operations:
      - Write

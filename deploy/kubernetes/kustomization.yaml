# For a Strimzi cluster named `kafka`, in the namespace `kafka`, with a TLS listener on 9093 that takes SCRAM-SHA-512.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kafka

images:
  - name: milena
    newName: registry.example.com/milena # where you pushed the image
    newTag: 0.3.0

resources:
  - topics.yaml # the output of `milena topics --config milena.toml --as strimzi --partitions 12`
  - worker.yaml
  - executor.yaml
  - gateway.yaml
  - scaling.yaml
  - scraping.yaml
  - alerts.yaml # the output of deploy/prometheus/for_kubernetes.py
  - tools.yaml

# A generated name holds a hash of the content, so a change rolls the pods.
configMapGenerator:
  - name: milena
    files: [milena.toml]
  - name: milena-connection
    literals:
      - MILENA_CONFIG=/etc/milena/config/milena.toml
      - MILENA_KAFKA_BOOTSTRAP_SERVERS=kafka-kafka-bootstrap.kafka.svc:9093
      - MILENA_KAFKA_SECURITY_PROTOCOL=SASL_SSL
      - MILENA_KAFKA_SSL_CA_LOCATION=/etc/milena/ca/ca.crt
      - MILENA_KAFKA_SASL_MECHANISM=SCRAM-SHA-512
      - MILENA_KAFKA_SASL_PASSWORD_FILE=/etc/milena/user/password

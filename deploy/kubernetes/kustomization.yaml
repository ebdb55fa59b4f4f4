# For a Strimzi cluster named `kafka`, in the namespace `kafka`, with a TLS listener on 9093 that takes SCRAM-SHA-512.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kafka

images:
  - name: milena
    newName: registry.example.com/milena # where you pushed the image
    newTag: 0.1.0

resources:
  - topics.yaml # the output of `milena topics --config milena.toml --as strimzi --partitions 12`
  - worker.yaml
  - scaling.yaml

# The generated name holds a hash of the file, so a change of policy rolls the workers.
configMapGenerator:
  - name: milena
    files: [milena.toml]

# For the Prometheus Operator. Each service becomes a job of its own name.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: milena
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [milena, milena-executor, milena-gateway]}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - {port: metrics, interval: 15s}

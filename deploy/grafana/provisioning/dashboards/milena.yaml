apiVersion: 1
providers:
  - name: milena
    folder: Milena
    type: file
    options:
      path: /etc/grafana/dashboards

global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: milena
    # Compose's DNS gives one address for each replica of the service.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9464
        refresh_interval: 5s
  - job_name: milena-executor
    dns_sd_configs:
      - names: [executor]
        type: A
        port: 9465
        refresh_interval: 5s
  - job_name: milena-gateway
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 9466
        refresh_interval: 5s

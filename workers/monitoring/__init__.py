"""What a service tells its operators.

transaction_stats.py   what one transaction did, kept until it commits
metrics.py             the Prometheus metrics; series.py keeps their labels bounded
logs.py                JSON logs that hold no prompt and no credential
endpoints.py           /metrics, /healthz and /readyz
"""

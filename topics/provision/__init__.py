"""The topics and ACLs that a configuration needs.

plan.py            lists them
printing.py        prints the list for whoever provisions the cluster
create.py          creates the missing topics; adapting.py fits their settings to a cluster that refuses some
requirements.py    what must be true of the topics before a worker starts
cluster_check.py   `milena check`: compares a cluster with the list, and explains each difference
"""

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Compose answers a service's name with one address for each of its replicas.
  - job_name: swingstream
    dns_sd_configs:
      - names: [ingest, refresh, score, train]
        type: A
        port: 9100
      - names: [serve]
        type: A
        port: 8080

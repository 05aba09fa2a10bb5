# For a Prometheus in the same namespace. The headless Service names every role's pods.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: swingstream
    scrape_interval: 15s # Grafana's rates need several samples a minute
    dns_sd_configs:
      - names: [_http._tcp.swingstream-metrics]

apiVersion: 1
providers:
  - name: swingstream
    type: file
    options:
      path: /etc/grafana/dashboards

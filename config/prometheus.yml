# Merge these into your Prometheus config. The rules and the dashboard work under any job name.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: phcsyncd
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:19588"]

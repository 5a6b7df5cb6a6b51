# prometheus --config.file=configs/monitoring/prometheus.yaml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  # Rank 0 serves every rank's metrics: ringflash train --prometheus 9464
  - job_name: ringflash
    static_configs:
      - targets: ["127.0.0.1:9464"]

  # NVIDIA's dcgm-exporter, one a node: NVLink traffic, tensor-core use and hardware errors.
  - job_name: dcgm
    static_configs:
      - targets: ["127.0.0.1:9400"]

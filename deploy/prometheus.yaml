scrape_configs:
  - job_name: cuboid
    scrape_interval: 5s
    static_configs:
      - targets: ["server:8002"]

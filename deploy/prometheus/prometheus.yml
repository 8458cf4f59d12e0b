# Add these to your own configuration, which also says where Alertmanager is.
rule_files:
  - meterbook.rules.yml

scrape_configs:
  - job_name: meterbook # the rules use this name
    scrape_interval: 30s
    authorization:
      credentials_file: meterbook.key # a key with the scope read
    static_configs:
      # Each server by itself, since counters are a server's own.
      - targets: ["127.0.0.1:8080"]

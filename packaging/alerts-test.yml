# For `promtool test rules`: a sound member raises nothing, and each fault of the other raises its alert.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hearth",instance="sound"}', values: 1x90}
      - {series: 'up{job="hearth",instance="ill"}', values: 0x90}
      - {series: 'hearth_phase{job="hearth",instance="sound",phase="running"}', values: 1x90}
      - {series: 'hearth_phase{job="hearth",instance="ill",phase="running"}', values: 1x90}
      - {series: 'hearth_phase{job="hearth",instance="sound",phase="locked"}', values: 0x90}
      - {series: 'hearth_phase{job="hearth",instance="ill",phase="locked"}', values: 1x90}
      - {series: 'hearth_connected{job="hearth",instance="sound"}', values: 1x90}
      - {series: 'hearth_connected{job="hearth",instance="ill"}', values: 0x90}
      - {series: 'hearth_nodes{job="hearth",instance="sound",health="locked"}', values: 0x90}
      - {series: 'hearth_nodes{job="hearth",instance="ill",health="locked"}', values: 1x90}
      - {series: 'hearth_voters{job="hearth",instance="sound"}', values: 3x90}
      - {series: 'hearth_voters{job="hearth",instance="ill"}', values: 3x90}
      - {series: 'hearth_quorum_margin{job="hearth",instance="sound"}', values: 1x90}
      - {series: 'hearth_quorum_margin{job="hearth",instance="ill"}', values: -1x90}
      - {series: 'hearth_runnable_restarts_total{job="hearth",instance="sound",path="root"}', values: 2x90}
      - {series: 'hearth_runnable_restarts_total{job="hearth",instance="ill",path="root"}', values: 0+1x90}
      - {series: 'hearth_certificate_expiry_timestamp_seconds{job="hearth",instance="sound",subject="node"}', values: 86400x90}
      - {series: 'hearth_certificate_expiry_timestamp_seconds{job="hearth",instance="ill",subject="node"}', values: 9000x90}
      - {series: 'hearth_certificate_lifetime_seconds{job="hearth",instance="sound",subject="node"}', values: 86400x90}
      - {series: 'hearth_certificate_lifetime_seconds{job="hearth",instance="ill",subject="node"}', values: 86400x90}
      - {series: 'hearth_backup_age_seconds{job="hearth",instance="sound",kind="scheduled"}', values: 3000x90}
      - {series: 'hearth_backup_age_seconds{job="hearth",instance="ill",kind="scheduled"}', values: 20000x90}
      - {series: 'hearth_backup_interval_seconds{job="hearth",instance="sound"}', values: 3600x90}
      - {series: 'hearth_backup_interval_seconds{job="hearth",instance="ill"}', values: 3600x90}
      - {series: 'hearth_service_running{job="hearth",instance="sound",service="web"}', values: 1x90}
      - {series: 'hearth_service_running{job="hearth",instance="ill",service="web"}', values: 0x90}
      - {series: 'hearth_rollout_halted{job="hearth",instance="sound",service="web"}', values: 0x90}
      - {series: 'hearth_rollout_halted{job="hearth",instance="ill",service="web"}', values: 1x90}
      - {series: 'hearth_backup_age_seconds{job="hearth",instance="sound",kind="remote"}', values: 3000x90}
      - {series: 'hearth_backup_age_seconds{job="hearth",instance="ill",kind="remote"}', values: 20000x90}
      - {series: 'hearth_log_url_failing{job="hearth",instance="sound"}', values: 0x90}
      - {series: 'hearth_log_url_failing{job="hearth",instance="ill"}', values: 1x90}
      - {series: 'hearth_updates_halted{job="hearth",instance="sound"}', values: 0x90}
      - {series: 'hearth_updates_halted{job="hearth",instance="ill"}', values: 1x90}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{instance="sound"})
        eval_time: 80m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="HearthNodeDown"}', value: 1}
          - {labels: '{alertname="HearthNodeStuck"}', value: 1}
          - {labels: '{alertname="HearthNodeCutOff"}', value: 1}
          - {labels: '{alertname="HearthNodesUnwell"}', value: 1}
          - {labels: '{alertname="HearthQuorumLost"}', value: 1}
          - {labels: '{alertname="HearthRestarting"}', value: 1}
          - {labels: '{alertname="HearthCertificateExpiring"}', value: 1}
          - {labels: '{alertname="HearthScheduledBackupOverdue"}', value: 1}
          - {labels: '{alertname="HearthServiceDown"}', value: 1}
          - {labels: '{alertname="HearthRolloutHalted"}', value: 1}
          - {labels: '{alertname="HearthRemoteBackupOverdue"}', value: 1}
          - {labels: '{alertname="HearthLogsNotArriving"}', value: 1}
          - {labels: '{alertname="HearthUpdateHalted"}', value: 1}

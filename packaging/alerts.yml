# Prometheus rules for the nodes of one cluster, scraped as the job `hearth`.
groups:
  - name: hearth
    rules:
      - alert: HearthNodeDown
        expr: up{job="hearth"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          remedy: "ctl node list"
      - alert: HearthNodeStuck
        expr: hearth_phase{phase!~"running|decommissioned|awaiting-approval"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still {{ $labels.phase }}"
          remedy: "hearthd status"
      - alert: HearthNodeCutOff
        expr: hearth_connected == 0 and ignoring (phase) hearth_phase{phase="running"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reaches no curator"
          remedy: "hearthd status"
      - alert: HearthNodesUnwell
        expr: max without (instance, node_id) (hearth_nodes{health!="healthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are {{ $labels.health }}"
          remedy: "ctl doctor"
      - alert: HearthQuorumLost
        expr: hearth_quorum_margin < 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} hears from too few members for a quorum"
          remedy: "Start the members, or follow the runbooks"
      - alert: HearthQuorumAtRisk
        expr: hearth_quorum_margin == 0 and hearth_voters > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The loss of one more member would stop the control plane"
          remedy: "ctl cluster status"
      - alert: HearthRestarting
        expr: increase(hearth_runnable_restarts_total[15m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.path }} keeps failing on {{ $labels.instance }}"
          remedy: "ctl node tree NODE"
      - alert: HearthCertificateExpiring
        expr: (hearth_certificate_expiry_timestamp_seconds - time()) / hearth_certificate_lifetime_seconds < 0.25
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The certificate of {{ $labels.subject }} on {{ $labels.instance }} is not being renewed"
          remedy: "ctl node logs NODE --level warn"
      - alert: HearthScheduledBackupOverdue
        expr: hearth_backup_age_seconds{kind="scheduled"} > ignoring (kind) 3 * (hearth_backup_interval_seconds > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has missed its backups"
          remedy: "ctl node describe NODE"
      - alert: HearthBackupOld
        expr: min without (instance, node_id, kind) (hearth_backup_age_seconds{kind=~"downloaded|remote"}) > 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No backup has left the cluster for a week"
          remedy: "ctl backup create --out FILE"
      - alert: HearthRemoteBackupOverdue
        expr: hearth_backup_age_seconds{kind="remote"} > ignoring (kind) 3 * hearth_backup_interval_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Backups do not arrive at backup_url"
          remedy: "ctl doctor"
      - alert: HearthLogsNotArriving
        expr: hearth_log_url_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Logs from {{ $labels.instance }} do not arrive at log_url"
          remedy: "ctl doctor"
      - alert: HearthUpdateHalted
        expr: max without (instance, node_id) (hearth_updates_halted) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "An update has halted"
          remedy: "ctl update status"
      - alert: HearthServiceDown
        expr: hearth_service_running == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} does not stay up on {{ $labels.instance }}"
          remedy: "ctl service list"
      - alert: HearthRolloutHalted
        expr: max without (instance, node_id) (hearth_rollout_halted) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.service }} has halted"
          remedy: "ctl service list"
      - alert: HearthCallsSlow
        expr: histogram_quantile(0.99, sum without (method) (rate(hearth_call_duration_seconds_bucket{method!~"GetTree|Relay|ReadStoredLogs|InspectNode|.*Documents|CreateBackup|DecommissionNodes"}[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The curator on {{ $labels.instance }} is slow"
          remedy: "ctl node logs NODE --path root.roles.consensus.etcd --level warn"

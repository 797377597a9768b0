# For the metrics of `nccl-prof monitor`, or of `nccl-prof export --to prometheus --follow`.
# See docs/reference/monitor.md and docs/reference/exports.md.
groups:
  - name: nccl-prof
    rules:
      - alert: NcclHostHangsJob
        expr: nccl_prof_host_findings{kind="hang"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} has hung or crashed job {{ or $labels.job_id $labels.trace }}"
          description: "The advised action is {{ $labels.action }}. `nccl-prof diagnose` on the trace gives the evidence."

      - alert: NcclSlowHost
        expr: nccl_prof_host_findings{kind=~"straggler|slow_link"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} slows job {{ or $labels.job_id $labels.trace }} ({{ $labels.kind }})"
          description: "The advised action is {{ $labels.action }}. `nccl-prof hosts` shows whether it slows other jobs too."

      # This fires even if no host can be blamed.
      - alert: NcclJobHung
        expr: >
          nccl_prof_oldest_unfinished_age_seconds > 120
          and on (instance, trace, run) nccl_prof_job_exited == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.trace }}: an operation has been unfinished for {{ $value | humanizeDuration }}"
          description: "`nccl-prof diagnose` on the trace names the rank."

      - alert: NcclJobSilent
        expr: >
          time() - nccl_prof_last_write_timestamp_seconds > 300
          and on (instance, trace, run) nccl_prof_job_exited == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.trace }}: no rank has written for {{ $value | humanizeDuration }}"
          description: "The job was killed, its disk is full, or the monitor has stopped."

      - alert: NcclSlowRankOrLink
        expr: >
          nccl_prof_culprit_rank{kind=~"straggler|slow_link"}
          and on (instance, trace, run) nccl_prof_job_exited == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.trace }}: {{ $labels.kind }} at rank {{ $value }}"
          description: "`nccl-prof diagnose` on the trace gives the cause and the cost."

      - alert: NcclSlowChannel
        expr: >
          nccl_prof_findings{kind="slow_channel"} > 0
          and on (instance, trace, run) nccl_prof_job_exited == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.trace }}: a channel keeps finishing last"
          description: "`nccl-prof diagnose` on the trace names it."

      - alert: NcclRecordsLost
        expr: increase(nccl_prof_lost_operations_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.trace }}: the profiler is losing records ({{ $labels.reason }})"
          description: "The job is not affected, but the other metrics undercount."

# Prometheus rules for the few things that should wake someone. See docs/monitoring.md.
# They expect each cluster's routers and nodes in one job, whose name starts with "shardkv".
groups:
  - name: shardkv
    rules:
      - alert: ShardkvPartitionsUnavailable
        # The best view of any router, since one that is cut off sees everything as lost.
        expr: min by (job) (shardkv_partitions_unavailable) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} partitions are not serving. `shardkv status` says why."

      - alert: ShardkvPartitionsShortOfCopies
        expr: max by (job) (shardkv_partitions_short_of_copies) > 0
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} partitions lack a copy. Start the node, or approve the plan."

      - alert: ShardkvNoController
        expr: max by (job) (shardkv_controller_in_touch) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No router has a controller, so nothing fails over. Check the metadata store.

      - alert: ShardkvNoRouter
        expr: max by (job) (up{job=~"shardkv.*"}) unless count by (job) (shardkv_healthy)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No router can be scraped, so the cluster's health is unknown.

      - alert: ShardkvDiskFaulty
        expr: shardkv_disk_faulty == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its disk."

      - alert: ShardkvDiskFilling
        expr: >-
          shardkv_disk_free_bytes / shardkv_disk_size_bytes < 0.15
          and predict_linear(shardkv_disk_free_bytes[1h], 6 * 3600) < 0
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within six hours."

      - alert: ShardkvRequestsFailing
        expr: >-
          sum by (job) (rate(shardkv_requests_total{status=~"retry|in_doubt|expired"}[5m]))
          / sum by (job) (rate(shardkv_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away or left in doubt."

      - alert: ShardkvLockStuck
        expr: shardkv_lock_age_seconds > 30
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "Rows on {{ $labels.instance }} stay locked. `shardkv status` says what they wait for."

      - alert: ShardkvIndexBehind
        expr: max by (job) (shardkv_index_lag_seconds) > 300
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "A global index is {{ $value | humanizeDuration }} behind its table."

      - alert: ShardkvDamageFound
        # The count starts again with the node, and most damage is found just then.
        expr: >-
          increase(shardkv_damage_found_total[1h]) > 0
          or (shardkv_damage_found_total > 0 and time() - process_start_time_seconds < 3600)
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has found old or damaged data. Check its disk."

      - alert: ShardkvScrubBehind
        expr: shardkv_scrub_age_seconds > 2 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has not finished scrubbing for two days."

      - alert: ShardkvClockWrong
        expr: max by (job) (shardkv_clock_skew_seconds) > 5
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "A clock is {{ $value | humanizeDuration }} off. `shardkv clock show` says whose."

      - alert: ShardkvNodesSlow
        expr: max by (job) (shardkv_nodes_slow) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} nodes are slow. `shardkv status` names them."

      - alert: ShardkvHistoryCut
        expr: max by (job) (shardkv_nodes_low_disk) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} nodes are low on disk, and are deleting history early. `shardkv status` names them."

      - alert: ShardkvPartitionsCrowded
        expr: max by (job) (shardkv_partitions_crowded) > 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} partitions have copies that share a host or zone. Rebalance."

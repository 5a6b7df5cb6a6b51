groups:
  - name: ringflash
    rules:
      # The 15 minutes allow for an evaluation, a save, or the first step, whose time is not yet known.
      - alert: RingflashStalled
        expr: |
          time() - ringflash_last_report_timestamp_seconds
            > 900 + 5 * (ringflash_step_seconds or 0 * ringflash_last_report_timestamp_seconds)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has finished no step for {{ $value | humanizeDuration }}."

      - alert: RingflashNonFiniteLoss
        expr: ringflash_nonfinite == 1 or increase(ringflash_nonfinite_steps_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} had a step whose loss or gradient was not finite."

      - alert: RingflashStraggler
        expr: |
          ringflash_rank_busy_seconds == ignoring(rank) group_left max without(rank) (ringflash_rank_busy_seconds)
            and ignoring(rank) ringflash_straggle > 1.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }} keeps the others waiting."

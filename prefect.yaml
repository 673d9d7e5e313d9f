# Deployments for a work pool whose workers have egparse installed. See docs/operations.md.
name: egparse
pull: []

deployments:
  - name: default
    entrypoint: egparse_flows.parse_catalog
    work_pool: &pool
      name: egparse

  - name: scheduled
    entrypoint: egparse_flows.parse_catalog
    work_pool: *pool
    parameters:
      source: "{{ $EGPARSE_SOURCE }}"
      output: "{{ $EGPARSE_OUTPUT }}"
    schedules:
      - cron: "0 2 * * *"
    # A run that is scheduled while the previous one is still running is cancelled, not queued.
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW

  - name: default
    entrypoint: egparse_flows.retrain_cfpd
    work_pool: *pool

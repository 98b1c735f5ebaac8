# `instep up` registers these with its suite and that suite's schedule. By hand, from the checkout:
#   prefect work-pool create instep --type process
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
name: instep

# The flow comes with the installed package, so a worker has nothing to fetch.
pull: []

definitions:
  work_pool: &work_pool
    name: instep
    job_variables:
      env:
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"  # automations.yaml ends a run whose heartbeats stop
        DO_NOT_TRACK: "1"

deployments:
  - name: nightly
    description: Validates the suite on a schedule.
    entrypoint: instep.flows.validate.validate
    parameters: {suite: demo}
    schedules:
      - {slug: nightly, cron: "0 2 * * *", timezone: UTC}
    work_pool: *work_pool

  - name: on-demand
    description: Validates a suite, or some of its cases or checks, when asked.
    entrypoint: instep.flows.validate.validate
    parameters: {suite: demo}
    work_pool: *work_pool
